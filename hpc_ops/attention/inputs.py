"""The arguments that the forward and the backward op share, and their checks."""

from typing import NamedTuple

import torch
from torch import Tensor

from hpc_ops.elementwise.philox import KEY_SCHEMA, check_key
from hpc_ops.runtime.errors import bad_argument, check_broadcasts, check_dtype, check_shape

UNBOUNDED = -1
MAX_DEPTH = 256

SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? sinks, "
    "Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, SymInt max_seqlen_q, SymInt max_seqlen_k, "
    "float? scale, float? softcap, int left, int right, bool bottom_right, "
    f"float dropout_p, {KEY_SCHEMA}, str? algorithm"
)


class Inputs(NamedTuple):
    """q, k and v are [B, H, S, D]. Packed sequences lie along S of a batch of one."""

    q: Tensor
    k: Tensor
    v: Tensor
    # Has 4 dimensions, and broadcasts to the scores. Boolean, or added to them.
    mask: Tensor | None = None
    sinks: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    max_seqlen_q: int = 0
    max_seqlen_k: int = 0
    scale: float | None = None
    softcap: float | None = None
    # The keys that a query sees on each side of the diagonal.
    left: int = UNBOUNDED
    right: int = UNBOUNDED
    # Whether the diagonal ends at the last key, or else starts at the first.
    bottom_right: bool = False
    dropout_p: float = 0.0
    key: Tensor | None = None
    seed: int = 0
    offset: int = 0
    algorithm: str | None = None

    @property
    def has_bias(self) -> bool:
        return self.mask is not None and self.mask.dtype != torch.bool

    @property
    def score_scale(self) -> float:
        return self.scale if self.scale is not None else max(self.q.shape[-1], 1) ** -0.5


# Where `key`, `seed` and `offset` are among the arguments.
DROPOUT_KEY = slice(Inputs._fields.index("key"), Inputs._fields.index("offset") + 1)


def check_heads(
    op: str, names: tuple[str, str, str], q: Tensor, k: Tensor, v: Tensor, paged: bool = False
) -> None:
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    if not (len(q_shape) == len(k_shape) == len(v_shape) == 4 and q.dtype == k.dtype == v.dtype):
        for name, tensor in zip(names, (q, k, v), strict=True):
            if tensor.dim() != 4:
                raise bad_argument(op, name, "have 4 dimensions", f"shape {list(tensor.shape)}")
            check_dtype(op, name, tensor, q.dtype)
    (q_batch, heads, _, depth), (batch, kv_heads, keys, k_depth) = q_shape, k_shape
    if not paged and batch != q_batch:
        raise bad_argument(op, names[1], f"have the batch size of `{names[0]}`, {q_batch}", batch)
    if k_depth != depth:
        raise bad_argument(op, names[1], f"have the head size of `{names[0]}`, {depth}", k_depth)
    if heads != kv_heads and (kv_heads == 0 or heads % kv_heads):
        expected = f"have a number of heads that divides the {heads} of `{names[0]}`"
        raise bad_argument(op, names[1], expected, kv_heads)
    if v_shape[0] != batch or v_shape[1] != kv_heads or v_shape[2] != keys:
        expected = f"have the batch, heads and length of `{names[1]}`, {[batch, kv_heads, keys]}"
        raise bad_argument(op, names[2], expected, list(v.shape[:3]))


def check_inputs(op: str, inputs: Inputs) -> None:
    q, k, v, mask, sinks, query_offsets, key_offsets = inputs[:7]
    check_heads(op, ("q", "k", "v"), q, k, v)
    if sinks is not None:
        check_dtype(op, "sinks", sinks, q.dtype, torch.float32)
        check_shape(op, "sinks", sinks, (q.shape[1],))
    if mask is not None:
        check_dtype(op, "mask", mask, torch.bool, torch.float32, q.dtype)
        if mask.dim() != 4:
            raise bad_argument(op, "mask", "have 4 dimensions", f"shape {list(mask.shape)}")
        check_broadcasts(op, "mask", mask, (*q.shape[:3], k.shape[2]))
    if mask is not None or inputs.dropout_p:
        for name in ("softcap", "sinks", "cu_seqlens_q"):
            if getattr(inputs, name) is not None:
                raise bad_argument(op, name, "be None beside a mask or dropout", "a value")
    if query_offsets is not None or key_offsets is not None:
        _check_packing(op, inputs)
    check_key(op, inputs.key)


def _check_packing(op: str, inputs: Inputs) -> None:
    query_offsets, key_offsets = inputs.cu_seqlens_q, inputs.cu_seqlens_k
    for name, offsets in (("cu_seqlens_q", query_offsets), ("cu_seqlens_k", key_offsets)):
        if not isinstance(offsets, Tensor):
            raise bad_argument(op, name, "be a tensor", type(offsets).__name__, TypeError)
        check_dtype(op, name, offsets, torch.int32, torch.int64)
        if offsets.dim() != 1 or offsets.numel() == 0:
            raise bad_argument(op, name, "be a vector of offsets", f"shape {list(offsets.shape)}")
    assert query_offsets is not None and key_offsets is not None
    check_shape(op, "cu_seqlens_k", key_offsets, query_offsets.shape)
    if inputs.q.shape[0] != 1:
        raise bad_argument(op, "q", "be a batch of one, when packed", inputs.q.shape[0])
