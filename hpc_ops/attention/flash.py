"""`flash_attention` and its form for packed batches."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from hpc_ops.attention.inputs import MAX_DEPTH, UNBOUNDED, Inputs, check_inputs
from hpc_ops.attention.ops import attention
from hpc_ops.attention.planning import ALGORITHMS, SPECIALISTS
from hpc_ops.attention.reference import Outputs, attend
from hpc_ops.runtime.errors import bad_argument
from hpc_ops.runtime.routing import public

Window = Sequence[int | None] | None
Result = Tensor | tuple[Tensor, Tensor]

_public = partial(public, algorithms=ALGORITHMS, specialists=SPECIALISTS, autocast="lower")


def band_sides(op: str, causal: bool, window: Window) -> tuple[int, int]:
    """The keys seen to the left and to the right. As elsewhere, -1 is no limit, like None."""
    if window is None:
        return UNBOUNDED, 0 if causal else UNBOUNDED
    is_pair = isinstance(window, Sequence) and len(window) == 2
    if not is_pair or not all(s is None or (isinstance(s, int) and s >= -1) for s in window):
        expected = "be (left, right), each a number of keys or None"
        raise bad_argument(op, "window", expected, repr(window), ValueError)
    left, right = (UNBOUNDED if side is None else side for side in window)
    return left, 0 if causal else right


def checked_softcap(op: str, softcap: float | None) -> float | None:
    """As elsewhere, zero is no cap, like None."""
    if softcap and not 0 < softcap < math.inf:
        raise bad_argument(op, "softcap", "be a positive number or None", softcap, ValueError)
    return float(softcap) if softcap else None


def check_depths(op: str, q: Tensor, v: Tensor, v_name: str = "v") -> None:
    if q.shape[-1] > MAX_DEPTH or v.shape[-1] > MAX_DEPTH:
        name, tensor = ("q", q) if q.shape[-1] > MAX_DEPTH else (v_name, v)
        raise bad_argument(op, name, f"have a head size to {MAX_DEPTH}", tensor.shape[-1])


def _inputs(
    op: str,
    heads: Sequence[Tensor],
    packing: tuple[Tensor | None, Tensor | None, int, int] = (None, None, 0, 0),
    *,
    causal: bool = False,
    window: Window = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    algorithm: str | None = None,
) -> Inputs:
    q, k, v = heads
    cap, (left, right) = checked_softcap(op, softcap), band_sides(op, causal, window)
    inputs = Inputs(
        q, k, v, None, sinks, *packing, scale, cap, left, right, True, algorithm=algorithm
    )
    check_inputs(op, inputs)
    check_depths(op, q, v)
    return inputs


def _on_kernels(inputs: Inputs) -> Outputs:
    outputs: Outputs = attention(*inputs)
    return outputs


def _batched(
    compute: Callable[[Inputs], Outputs],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: bool = False,
    **options: Any,
) -> Result:
    out, lse, _ = compute(_inputs("flash_attention", (q, k, v), **options))
    return (out, lse) if return_lse else out


def _packed(
    compute: Callable[[Inputs], Outputs],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    return_lse: bool = False,
    **options: Any,
) -> Result:
    op = "flash_attention_varlen"
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if tensor.dim() != 3:
            raise bad_argument(op, name, "be [tokens, heads, size]", f"shape {list(tensor.shape)}")
    if cu_seqlens_q is None:  # Which the op would take for a batch that is not packed.
        raise bad_argument(op, "cu_seqlens_q", "be a tensor", "NoneType", TypeError)
    heads = [tensor.transpose(0, 1).unsqueeze(0) for tensor in (q, k, v)]
    packing = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    out, lse, _ = compute(_inputs(op, heads, packing, **options))
    out = out.squeeze(0).transpose(0, 1)
    return (out, lse.squeeze(0)) if return_lse else out


@_public(partial(_batched, attend))
def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: Window = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    algorithm: str | None = None,
) -> Result:
    """Attention over [B, H, S, D], whose diagonal ends at the last key.

    `k` and `v` may have fewer heads. `window=(left, right)` counts the keys seen besides the
    query's own. `sinks` is one more logit for each head. The log-sum-exp is [B, H, S], in fp32.
    """
    return _batched(
        _on_kernels,
        *(q, k, v),
        causal=causal,
        window=window,
        scale=scale,
        softcap=softcap,
        sinks=sinks,
        return_lse=return_lse,
        algorithm=algorithm,
    )


@_public(partial(_packed, attend))
def flash_attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    causal: bool = False,
    window: Window = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    algorithm: str | None = None,
) -> Result:
    """`flash_attention` over sequences packed into [tokens, H, D], between the given offsets.

    Tokens outside every sequence get zeros. The log-sum-exp is [H, tokens].
    """
    return _packed(
        _on_kernels,
        *(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k),
        causal=causal,
        window=window,
        scale=scale,
        softcap=softcap,
        sinks=sinks,
        return_lse=return_lse,
        algorithm=algorithm,
    )
