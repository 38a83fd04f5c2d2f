"""`flash_decode`."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from hpc_ops.attention.decoding import ops, reference
from hpc_ops.attention.decoding.execution import ALGORITHM
from hpc_ops.attention.decoding.step import OP, Step, check_step
from hpc_ops.attention.flash import Result, Window, band_sides, check_depths, checked_softcap
from hpc_ops.runtime.errors import bad_argument
from hpc_ops.runtime.routing import is_traced, public


def _on_kernels(step: Step) -> tuple[Tensor, Tensor]:
    if is_traced():
        # The dispatcher would get to a wrong type first. Otherwise the op checks.
        check_step(step)
    outputs: tuple[Tensor, Tensor] = (ops.decode if step.k is None else ops.append_and_decode)(
        *step
    )
    if step.k is not None and not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version((step.k_cache, step.v_cache))
    return outputs


def _in_stock_torch(step: Step) -> tuple[Tensor, Tensor]:
    check_step(step)
    return reference.decode(step)


def _decode(
    compute: Callable[[Step], tuple[Tensor, Tensor]],
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor,
    *,
    k: Tensor | None = None,
    v: Tensor | None = None,
    page_table: Tensor | None = None,
    causal: bool = False,
    window: Window = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    algorithm: str | None = None,
) -> Result:
    if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(q.device.type):
        # A cast of the cache would be a copy, so the cache decides.
        q = q.to(k_cache.dtype)
        k, v = (new if new is None else new.to(k_cache.dtype) for new in (k, v))
    scoring = scale, checked_softcap(OP, softcap), *band_sides(OP, causal, window)
    step = Step(q, k_cache, v_cache, lengths, k, v, page_table, sinks, *scoring, algorithm)
    if torch.is_grad_enabled() and (is_traced() or torch._C._any_requires_grad(*step)):
        _refuse_gradients(step)
    if q.dim() == v_cache.dim() == 4:
        check_depths(OP, q, v_cache, "v_cache")
    out, lse = compute(step)
    return (out, lse) if return_lse else out


def _refuse_gradients(step: Step) -> None:
    for name, value in zip(Step._fields, step[:8], strict=False):
        if isinstance(value, Tensor) and value.requires_grad:
            expected = (
                "need no gradient, as decoding has none "
                "(call it under torch.no_grad(), or train with flash_attention)"
            )
            raise bad_argument(OP, name, expected, "a tensor that requires grad")


@public(partial(_decode, _in_stock_torch), algorithms=(ALGORITHM,))
def flash_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor,
    *,
    k: Tensor | None = None,
    v: Tensor | None = None,
    page_table: Tensor | None = None,
    causal: bool = False,
    window: Window = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    algorithm: str | None = None,
) -> Result:
    """`flash_attention` of q [B, H, S, D] to the first `lengths[b]` keys of a cache. No gradient.

    The caches are [B, H, capacity, D] or, with an int32 `page_table` [B, most pages], are
    [pages, H, page size, D]. `k` and `v` [B, H, new, D] are written after the cached keys and
    attended to as well. The caller advances `lengths`.
    """
    return _decode(
        _on_kernels,
        *(q, k_cache, v_cache, lengths),
        k=k,
        v=v,
        page_table=page_table,
        causal=causal,
        window=window,
        scale=scale,
        softcap=softcap,
        sinks=sinks,
        return_lse=return_lse,
        algorithm=algorithm,
    )
