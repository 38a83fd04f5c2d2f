"""Any filter, stride, dilation and multiplier: a thread has a comb of eight places, or of taps."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from hpc_ops.conv.formats import NHWC
from hpc_ops.conv.repacking import axis, repack
from hpc_ops.conv.routes.depthwise.costs import Rates, estimate
from hpc_ops.conv.routes.depthwise.task import BOTH, FILTER, Kernel, Task
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import ceil_div

_WARPS, _TEETH, _LONG_COMB = 4, 8, 64
_FEW_PRODUCTS = 5_000_000
# Positions along a comb are 32-bit.
_MOST_STEP = 2**22
_RATES: Rates = (
    (2.84, 5.15, 0.0, 9.33),
    (8.24, 1.42, 2.69, 12.2, 0.0),
    (0.0, 0.192, 0.134),
    (0.31, 0.177),
)


class Combs(NamedTuple):
    channels_last: bool
    along_rows: bool
    place_step: int
    tap_step: int
    source_step: int
    places: int
    place_phases: int
    place_combs: int
    tap_phases: int
    tap_combs: int
    filter_stride: int
    tap_stride: int


def _any_strides(_: Tensor) -> bool:
    return True


def _cut(size: int, step: int, teeth: int) -> tuple[int, int]:
    """The phases and the combs that cover an axis."""
    phases = min(step, size)
    return phases, phases * ceil_div(size, step * teeth)


def microseconds(card: Card, task: Task, tiling: Combs, parts: int) -> float:
    along, across = (task.rows, task.columns) if tiling.along_rows else (task.columns, task.rows)
    items, sums = task.images * tiling.place_combs * across.target, task.work != FILTER
    if sums:
        chains = visits = across.taps * tiling.tap_combs
        length = min(tiling.places, ceil_div(along.target, tiling.place_step))
        serial = ceil_div(items, parts * (_WARPS if tiling.channels_last else 32 * _WARPS))
    else:
        serial = visits = across.taps * tiling.tap_phases
        if task.transposed:  # One thread adds up all of a channel's filters.
            serial *= task.multiplier
        chains = visits // (along.stride if task.transposed else 1)
        length = ceil_div(along.taps, tiling.tap_step)
    rounds, warps = ceil_div(length, 4), items * task.filters / 32 / card.multiprocessors / 100
    # Along contiguous rows, each lane's comb lies in other sectors.
    scattered = not (tiling.along_rows or tiling.channels_last) and sums
    busy = (
        warps,
        warps * visits,
        warps * chains * rounds,
        warps * chains * rounds * scattered,
        warps * visits * task.transposed,
    )
    return estimate(_RATES, task, parts, busy, (1, serial, serial * rounds), (1, sums))


def kernels(card: Card, task: Task) -> Iterator[Kernel]:
    along_rows = task.rows.taps >= task.columns.taps and not task.is_line
    along, across = (task.rows, task.columns) if along_rows else (task.columns, task.rows)
    if task.work == BOTH or along.stride * along.dilation > _MOST_STEP:
        return
    common = math.gcd(along.stride, along.dilation)
    tap_step, few = along.stride // common, along.dilation // common
    many = few * along.stride
    place_step, source_step = (many, few) if task.transposed else (few, many)
    places = _TEETH if task.work == FILTER else _LONG_COMB
    place_cut, tap_cut = _cut(along.target, place_step, places), _cut(along.taps, tap_step, _TEETH)
    items = task.images * place_cut[1] * across.target

    channels_last, parts, gather = task.format == NHWC, 1, None
    weight_strides = task.taps, 1
    if task.work != FILTER:
        members, lanes = (_WARPS, 32) if channels_last else (32 * _WARPS, 1)
        blocks = ceil_div(task.filters, lanes) * across.taps * tap_cut[1]
        parts = min(ceil_div(16 * card.multiprocessors, blocks), ceil_div(items, members))
    elif channels_last and task.taps > 9 and task.target_elements * task.taps > _FEW_PRODUCTS:
        # Otherwise each lane's weight comes from a line of its own.
        gather = repack([axis(task.taps, 1), axis(task.filters, task.taps)], task.itemsize)
        weight_strides = 1, task.filters
    steps = place_step, tap_step, source_step
    tiling = Combs(channels_last, along_rows, *steps, places, *place_cut, *tap_cut, *weight_strides)
    time = microseconds(card, task, tiling, parts) + (gather.microseconds if gather else 0)
    yield Kernel(
        time, "depthwise_general", "general", tiling, parts, reads=_any_strides, gather=gather
    )
