"""Turns a step of decoding into a launch."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from hpc_ops.attention import masks, operands
from hpc_ops.attention.decoding import launches, planning, reference
from hpc_ops.attention.decoding.step import OP, Step
from hpc_ops.attention.inputs import MAX_DEPTH, UNBOUNDED
from hpc_ops.attention.problem import FAR, Band, Size
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.errors import bad_argument, check_dtype
from hpc_ops.runtime.layout import DTYPE_CODES, PACK_BYTES
from hpc_ops.runtime.planner import Planner
from hpc_ops.runtime.plans import Plan
from hpc_ops.runtime.prepared import Kernel
from hpc_ops.runtime.routing import FLOAT_DTYPES

ALGORITHM = "decode"
_NO_DROPOUT = (None, 0, 0), 0, 1.0


def _propose(
    card: Card, size: Size, dtype: torch.dtype, band: Band, is_dense: bool
) -> Iterator[Plan]:
    if max(size.depth, size.value_depth) > MAX_DEPTH or not launches.is_countable(size):
        expected = (
            f"have a head size to {MAX_DEPTH}, room for under 2^29 keys in a sequence, "
            "and for under 2^33 in all heads of all sequences"
        )
        raise bad_argument(OP, "k_cache", expected, size)
    for option in planning.launches(card, launches.Work.of(size, dtype.itemsize, band), is_dense):
        yield Plan(
            ALGORITHM,
            "the keys are cut into shares on the device",
            option,
            workspace_bytes=8 * option.workspace_words,
            shared_bytes=option.shape.shared_bytes,
        )


_planner = Planner(OP, _propose)


def prepare(outputs: tuple[Tensor, Tensor], *args: Any) -> Kernel:
    step = Step(*args)
    q, k_cache, v_cache, lengths, k, v, page_table = step[:7]
    check_dtype(OP, "q", q, *FLOAT_DTYPES)
    batch, heads, queries, _ = q.shape
    if not (batch and heads and queries):
        return lambda _, args: reference.append(Step(*args))
    pages, kv_heads, page_size, _ = k_cache.shape
    device, dtype, algorithm, count = q.get_device(), q.dtype, step.algorithm, step.appended
    depth, value_depth = operands.packed_depth(q), operands.packed_depth(v_cache)
    band = Band(_side(step.left), _side(step.right), True)
    size = Size(batch, heads, kv_heads, queries, step.capacity, depth, value_depth)
    most = Size(batch, heads, kv_heads, queries, step.capacity + count, depth, value_depth)

    q_source, target = operands.source(q, depth), operands.target(outputs[0], value_depth)
    k_side, v_side = _cache_side(k_cache), _cache_side(v_cache)
    if k is not None and v is not None:
        k_source, v_source = operands.source(k, depth), operands.source(v, value_depth)
    paging = *((0, 0) if page_table is None else page_table.stride()), pages, page_size
    has_runs = (k_cache.stride(2), v_cache.stride(2)) == (depth, value_depth) and (
        page_table is None or page_size % launches.STEP_KEYS == 0
    )
    counting = lengths.stride(0), lengths.dtype == torch.int64
    scale = max(q.shape[3], 1) ** -0.5 if step.scale is None else step.scale
    softcap, code = step.softcap or 0.0, DTYPE_CODES[dtype]

    def kernel(outputs: tuple[Tensor, Tensor], args: tuple[Any, ...]) -> None:
        out, lse = outputs
        q, k_cache, v_cache, lengths, k, v, page_table, sinks = args[:8]
        keys, values = k_side(k_cache), v_side(v_cache)
        plan = _planner(device, algorithm, most, dtype, band, has_runs and keys[3] and values[3])
        cache = keys, values, (page_table, *paging), (lengths, *counting)
        appended = (k_source(k), v_source(v), count) if count else launches.NOTHING_APPENDED
        sinks = None if sinks is None else sinks.float().contiguous()
        scoring = scale, softcap, band, masks.NO_MASK, sinks, _NO_DROPOUT
        written = target(out)
        plan.config.decode(
            device, (q_source(q), written, lse, cache, appended, size, scoring, code)
        )
        operands.settle(out, written)

    return kernel


def _side(keys: int) -> int:
    return FAR if keys == UNBOUNDED else min(max(keys, 0), FAR)


def _cache_side(like: Tensor) -> Callable[[Tensor], tuple[Any, ...]]:
    """Fills a `CacheSide`, from any cache that is laid out like this one."""
    pages, heads, slots, depth = like.shape
    page, head, slot, step = like.stride()
    # The stride of a lone element can be anything.
    page, head, slot = page * (pages > 1), head * (heads > 1), slot * (slots > 1)
    bits = (page | head | slot | depth) * like.itemsize | (step != 1)
    return lambda t: ((t, page, head, slot), step, depth, (t.data_ptr() | bits) % PACK_BYTES == 0)
