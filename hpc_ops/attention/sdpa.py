"""`scaled_dot_product_attention`: torch's argument rules, mapped onto the attention op."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from hpc_ops.attention.inputs import MAX_DEPTH, UNBOUNDED, Inputs, check_heads
from hpc_ops.attention.ops import attention
from hpc_ops.attention.planning import ALGORITHMS, SPECIALISTS
from hpc_ops.elementwise.philox import draw_key
from hpc_ops.runtime.errors import bad_argument, check_broadcasts, check_dtype
from hpc_ops.runtime.routing import Unsupported, public

_OP = "scaled_dot_product_attention"
_NAMES = "query", "key", "value"


@public(
    F.scaled_dot_product_attention, algorithms=ALGORITHMS, specialists=SPECIALISTS, autocast="lower"
)
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    algorithm: str | None = None,
) -> Tensor | Unsupported:
    """A drop-in for `F.scaled_dot_product_attention`, whose diagonal starts at the first key."""
    heads = query, key, value
    for name, tensor in zip(_NAMES, heads, strict=True):
        if tensor.dim() < 2 + enable_gqa:
            expected = f"have at least {2 + enable_gqa} dimensions"
            raise bad_argument(_OP, name, expected, f"shape {list(tensor.shape)}")
    if max(query.shape[-1], value.shape[-1]) > MAX_DEPTH:
        return Unsupported(f"the head size is over {MAX_DEPTH}")
    if not 0 <= dropout_p <= 1:
        raise bad_argument(_OP, "dropout_p", "be from 0 to 1", dropout_p)
    lead = query.shape[:-2]
    if not (len(lead) == 2 and lead == key.shape[:-2] == value.shape[:-2]):
        lead, (query, key, value) = _broadcast(heads, enable_gqa)
    check_heads(_OP, _NAMES, query, key, value)
    if attn_mask is not None:
        check_dtype(_OP, "attn_mask", attn_mask, torch.bool, torch.float32, query.dtype)
        check_broadcasts(_OP, "attn_mask", attn_mask, (*lead, query.shape[2], key.shape[2]))
        is_shared = math.prod(attn_mask.shape[:-3]) == 1
        attn_mask = _in_four_dimensions(attn_mask, attn_mask.shape[:-3] if is_shared else lead[:-1])
    inputs = Inputs(
        *(query, key, value, attn_mask, None, None, None, 0, 0),
        *(scale, None, UNBOUNDED, 0 if is_causal else UNBOUNDED, False, float(dropout_p)),
        *(draw_key(_OP, query) if dropout_p else (None, 0, 0)),
        algorithm,
    )
    out: Tensor = attention(*inputs)[0]
    return out if len(lead) == 2 else out.view(*lead, *out.shape[2:])


def _broadcast(heads: tuple[Tensor, ...], grouped: bool) -> tuple[torch.Size, list[Tensor]]:
    """The result's leading sizes, and the tensors with one batch dimension and one of heads."""
    rank = max(tensor.dim() for tensor in heads)
    query, key, value = (t if t.dim() > 2 else t.unsqueeze(0) for t in heads)
    count = query.shape[-3]
    if count == 1 and not grouped:
        count = max(key.shape[-3], value.shape[-3])
    for name, tensor in (("key", key), ("value", value)):
        own = tensor.shape[-3]
        if own != count and own != 1 and not (grouped and own and count % own == 0):
            expected = f"have a number of heads that {'divides' if grouped else 'is 1 or'} {count}"
            raise bad_argument(_OP, name, expected, own)
    if key.shape[-3] != value.shape[-3]:
        key, value = (t.repeat_interleave(count // t.shape[-3], -3) for t in (key, value))
    if query.shape[-3] != count:
        query = query.expand(*query.shape[:-3], count, -1, -1)
    batch = query.shape[:-3]
    if not batch == key.shape[:-3] == value.shape[:-3]:
        batch = torch.broadcast_shapes(batch, key.shape[:-3], value.shape[:-3])
    lead = torch.Size((*batch, count) if rank > 2 else ())
    return lead, [_in_four_dimensions(tensor, batch) for tensor in (query, key, value)]


def _in_four_dimensions(tensor: Tensor, batch: tuple[int, ...]) -> Tensor:
    if tensor.dim() == 4 and tensor.shape[:1] == batch:
        return tensor
    tail = (1, 1, 1, *tensor.shape)[-3:]
    return tensor.expand(*batch, *tail).reshape(math.prod(batch), *tail)
