"""`scaled_dot_product_attention`: torch's argument rules, mapped onto the attention op."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hpc_ops.attention.inputs import MAX_DEPTH, UNBOUNDED, check_heads
from hpc_ops.attention.ops import attention
from hpc_ops.attention.planning import ALGORITHMS, SPECIALISTS
from hpc_ops.elementwise.philox import draw_key
from hpc_ops.runtime.errors import bad_argument, check_broadcasts, check_dtype
from hpc_ops.runtime.routing import Unsupported, obstacle, public

_OP = "scaled_dot_product_attention"
_NAMES = "query", "key", "value"
# As `attn_mask`: the causal mask whose diagonal ends at the last key.
_LOWER_RIGHT: Any = "lower right"


def _stock(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *args: Any, **options: Any
) -> Tensor:
    if attn_mask is _LOWER_RIGHT:
        queries, keys = query.shape[-2], key.shape[-2]
        attn_mask = query.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    return F.scaled_dot_product_attention(query, key, value, attn_mask, *args, **options)


def _with_causal_bias(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor | None:
    """torch's CausalBias is a tensor subclass without data. Importing it would import Dynamo."""
    if type(attn_mask).__name__ != "CausalBias" or obstacle((query, key, value)):
        return None
    if is_causal:
        raise bad_argument(_OP, "is_causal", "be False beside a CausalBias", True, ValueError)
    is_causal = (
        attn_mask.variant.name == "UPPER_LEFT" or attn_mask.seq_len_q == attn_mask.seq_len_kv
    )
    mask = None if is_causal else _LOWER_RIGHT
    return scaled_dot_product_attention(query, key, value, mask, dropout_p, is_causal, **options)


@public(
    _stock,
    algorithms=ALGORITHMS,
    specialists=SPECIALISTS,
    autocast="lower",
    rescue=_with_causal_bias,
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
    q_shape, k_shape, v_shape = query.shape, key.shape, value.shape
    is_plain = len(q_shape) == len(k_shape) == len(v_shape) == 4
    if not is_plain:
        _check_ranks((query, key, value), 3 if enable_gqa else 2)
    if q_shape[-1] > MAX_DEPTH or v_shape[-1] > MAX_DEPTH:
        return Unsupported(f"the head size is over {MAX_DEPTH}")
    if not 0 <= dropout_p <= 1:
        raise bad_argument(_OP, "dropout_p", "be from 0 to 1", dropout_p)
    is_plain = is_plain and q_shape[0] == k_shape[0] == v_shape[0] and k_shape[1] == v_shape[1]
    if is_plain and (enable_gqa or q_shape[1] == k_shape[1]):
        lead: tuple[int, ...] = q_shape[0], q_shape[1]
    else:
        lead, (query, key, value) = _broadcast((query, key, value), enable_gqa)
    check_heads(_OP, _NAMES, query, key, value)
    lower_right = attn_mask is _LOWER_RIGHT
    if lower_right:
        attn_mask, is_causal = None, True
    if attn_mask is not None:
        check_dtype(_OP, "attn_mask", attn_mask, torch.bool, torch.float32, query.dtype)
        check_broadcasts(_OP, "attn_mask", attn_mask, (*lead, q_shape[-2], k_shape[-2]))
        if attn_mask.dim() != 4 or len(lead) != 2:
            own = attn_mask.shape[:-3]
            attn_mask = _in_four_dimensions(attn_mask, own if math.prod(own) == 1 else lead[:-1])
    out: Tensor = attention(
        *(query, key, value, attn_mask, None, None, None, 0, 0),
        *(scale, None, UNBOUNDED, 0 if is_causal else UNBOUNDED, lower_right, float(dropout_p)),
        *(draw_key(_OP, query) if dropout_p else (None, 0, 0)),
        algorithm,
    )[0]
    return out if len(lead) == 2 else out.view(*lead, *out.shape[2:])


def _check_ranks(heads: tuple[Tensor, ...], least: int) -> None:
    for name, tensor in zip(_NAMES, heads, strict=True):
        if tensor.dim() < least:
            expected = f"have at least {least} dimensions"
            raise bad_argument(_OP, name, expected, f"shape {list(tensor.shape)}")


def _broadcast(heads: tuple[Tensor, ...], grouped: bool) -> tuple[torch.Size, list[Tensor]]:
    """The result's leading sizes, and the tensors with one batch dimension and one of heads."""
    rank = max(tensor.dim() for tensor in heads)
    query, key, value = (t if t.dim() > 2 else t.unsqueeze(0) for t in heads)
    count = query.shape[-3]
    if count == 1 and not grouped:
        count = value.shape[-3] if key.shape[-3] == 1 else key.shape[-3]
    for name, tensor in (("key", key), ("value", value)):
        got = tensor.shape[-3]
        if got != count and got != 1 and not (grouped and got and count % got == 0):
            expected = f"have a number of heads that {'divides' if grouped else 'is 1 or'} {count}"
            raise bad_argument(_OP, name, expected, got)
    if key.shape[-3] != value.shape[-3]:
        key, value = (_with_heads(tensor, count) for tensor in (key, value))
    if query.shape[-3] != count:
        query = _with_heads(query, count)
    batch = query.shape[:-3]
    for name, tensor in (("key", key), ("value", value)):
        if (own := tensor.shape[:-3]) != batch:
            pairs = zip(reversed(own), reversed(batch), strict=False)
            if any(size != other and size != 1 and other != 1 for size, other in pairs):
                expected = f"have batch sizes that broadcast with {list(batch)}"
                raise bad_argument(_OP, name, expected, list(own))
            batch = torch.broadcast_shapes(batch, own)
    lead = torch.Size((*batch, count) if rank > 2 else ())
    return lead, [_in_four_dimensions(tensor, batch) for tensor in (query, key, value)]


def _with_heads(tensor: Tensor, count: int) -> Tensor:
    if tensor.shape[-3] in (1, count):
        return tensor.expand(*tensor.shape[:-3], count, -1, -1)
    return tensor.repeat_interleave(count // tensor.shape[-3], -3)


def _in_four_dimensions(tensor: Tensor, batch: tuple[int, ...]) -> Tensor:
    if tensor.dim() == 4 and tensor.shape[:1] == batch:
        return tensor
    tail = (1, 1, 1, *tensor.shape)[-3:]
    if tensor.dim() < 4 and not batch:
        return tensor.view(size=(1, *tail))
    return tensor.expand(*batch, *tail).reshape(math.prod(batch), *tail)
