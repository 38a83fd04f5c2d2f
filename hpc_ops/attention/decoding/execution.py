"""Turns a step of decoding into a launch."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hpc_ops.attention import masks, operands
from hpc_ops.attention.decoding import launches, reference
from hpc_ops.attention.decoding.step import OP, Step
from hpc_ops.attention.inputs import MAX_DEPTH, UNBOUNDED
from hpc_ops.attention.problem import FAR, Band, Size
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.errors import bad_argument, check_dtype
from hpc_ops.runtime.layout import DTYPE_CODES, PACK_BYTES
from hpc_ops.runtime.planner import Planner
from hpc_ops.runtime.plans import Plan
from hpc_ops.runtime.routing import FLOAT_DTYPES

ALGORITHM = "decode"
_NO_DROPOUT = (None, 0, 0), 0, 1.0


def _propose(card: Card, size: Size, dtype: torch.dtype, band: Band) -> Iterator[Plan]:
    if max(size.depth, size.value_depth) > MAX_DEPTH or not launches.is_countable(size):
        expected = (
            f"have a head size to {MAX_DEPTH}, room for under 2^29 keys in a sequence, "
            "and for under 2^33 in all heads of all sequences"
        )
        raise bad_argument(OP, "k_cache", expected, size)
    for option in launches.launches(card, size, dtype.itemsize, band):
        yield Plan(
            ALGORITHM,
            "equal shares of the keys, cut on the device",
            option,
            workspace_bytes=8 * option.workspace_words,
            shared_bytes=option.shape.shared_bytes,
        )


_planner = Planner(OP, _propose)


def run(out: Tensor, lse: Tensor, step: Step) -> None:
    q, k_cache, v_cache, lengths, k, v, page_table, sinks = step[:8]
    check_dtype(OP, "q", q, *FLOAT_DTYPES)
    batch, heads, queries, _ = q.shape
    if not (batch and heads and queries):
        return reference.append(step)
    pages, kv_heads, page_size, _ = k_cache.shape
    device, capacity, count = q.get_device(), step.capacity, step.appended
    depth, value_depth = operands.packed_depth(q), operands.packed_depth(v_cache)
    band = Band(_side(step.left), _side(step.right), True)
    most = Size(batch, heads, kv_heads, queries, capacity + count, depth, value_depth)
    plan = _planner(device, step.algorithm, most, q.dtype, band)

    table = launches.NO_PAGES if page_table is None else (page_table, *page_table.stride())
    cache = (
        _cache_side(k_cache),
        _cache_side(v_cache),
        (*table, pages, page_size),
        (lengths, lengths.stride(0), lengths.dtype == torch.int64),
    )
    appended: tuple[Any, ...] = launches.NOTHING_APPENDED
    if k is not None and v is not None and count:
        appended = operands.source(k, depth), operands.source(v, value_depth), count
    scoring = (
        max(q.shape[3], 1) ** -0.5 if step.scale is None else step.scale,
        step.softcap or 0.0,
        band,
        masks.NO_MASK,
        None if sinks is None else sinks.float().contiguous(),
        _NO_DROPOUT,
    )
    size = Size(batch, heads, kv_heads, queries, capacity, depth, value_depth)
    source, written = operands.source(q, depth), operands.target(out, value_depth)
    plan.config.decode(
        device,
        launches.DecodeCall(
            source, written, lse, cache, appended, size, scoring, DTYPE_CODES[q.dtype]
        ),
    )
    return operands.settle(out, written)


def _side(keys: int) -> int:
    return FAR if keys == UNBOUNDED else min(max(keys, 0), FAR)


def _cache_side(cache: Tensor) -> tuple[Any, ...]:
    """Fills a `CacheSide`."""
    pages, heads, slots, depth = cache.shape
    page_stride, head_stride, slot_stride, step = cache.stride()
    # The stride of a lone element can be anything.
    strides = page_stride * (pages > 1), head_stride * (heads > 1), slot_stride * (slots > 1)
    bits = cache.data_ptr() | (strides[0] | strides[1] | strides[2] | depth) * cache.itemsize
    return (cache, *strides), step, depth, step == 1 and bits % PACK_BYTES == 0
