"""Filters of any size at stride 1, as products with banded matrices on tensor cores."""

from collections.abc import Iterator
from typing import NamedTuple

from hpc_ops.conv.formats import NHWC
from hpc_ops.conv.routes.depthwise.costs import Rates, estimate, parts_for, resident_blocks
from hpc_ops.conv.routes.depthwise.task import BOTH, CORRELATE, Kernel, Task
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import ceil_div, round_up

_REGISTERS = 128
# A weight's gradient holds this many lags in each direction.
_MOST_LAGS = 32
_TABLE_MARGIN_BYTES, _OCTET_SKEW = 48, 64
_RATES: Rates = (
    (0.995, 2.15, 0.00729, 0.0),
    (0.0252, 0.13, 0.0576, 0.0187, 0.0241, 0.0264),
    (0.489, 3.21, 0.417, 0.181, 0.0785),
    (0.31, 0.796),
)


class Bands(NamedTuple):
    warps: int
    parts: int
    tile_rows: int
    tile_columns: int
    steps: int
    group_steps: int
    plane_pitch: int
    plane_bytes: int
    table_bytes: int
    residual_bytes: int
    source_run: int
    target_run: int
    shared_bytes: int


def _run(task: Task, width: int) -> int:
    if task.format == NHWC:
        return 1 if task.filters % 8 else 0
    return min(width & -width, 8)


def _even_share(size: int, most: int) -> int:
    return ceil_div(size, ceil_div(size, most))


def _jobs(task: Task, tile_rows: int, tile_columns: int) -> int:
    down, across = (
        ceil_div(task.rows.target, tile_rows),
        ceil_div(task.columns.target, tile_columns),
    )
    return task.images * down * across


def _pairs(sum_columns: int) -> int:
    return ceil_div(sum_columns, 16) if sum_columns <= 32 else 4


def microseconds(card: Card, task: Task, tiling: Bands) -> float:
    warps, parts, tile_rows, tile_columns, steps, group_steps = tiling[:6]
    rows, columns = task.rows, task.columns
    table_rows, sum_rows, sum_columns = (
        (tile_rows, rows.span, columns.span)
        if task.work == CORRELATE
        else (rows.taps, tile_rows, tile_columns)
    )
    resident = resident_blocks(card, 32 * warps, _REGISTERS, tiling.shared_bytes)
    blocks = ceil_div(ceil_div(task.filters, warps) * parts, card.multiprocessors)
    rounds = ceil_div(_jobs(task, tile_rows, tile_columns), parts)
    groups = rounds * table_rows * steps / group_steps / 10
    products = groups * group_steps * ceil_div(sum_rows, 16) * _pairs(sum_columns)
    halo = (tile_rows + rows.span) * (tile_columns + columns.span + 4) / (tile_rows * tile_columns)
    copies = rounds * tile_rows * tile_columns * (1 + halo) / (tiling.source_run or 6) / 100
    share, waves = blocks * warps, ceil_div(blocks, resident)
    busy = (
        tiling.shared_bytes / warps / 1000,
        rounds,
        groups,
        products,
        copies,
        copies * (task.format == NHWC),
    )
    waiting = 1, rounds, groups, products, copies
    moving = 1, (task.format == NHWC) * 8 / warps
    return estimate(
        _RATES,
        task,
        parts,
        tuple([share * term for term in busy]),
        tuple([waves * term for term in waiting]),
        moving,
    )


def kernel(card: Card, whole: Task, warps: int, most_rows: int, most_columns: int) -> Kernel | None:
    task = whole.stacked()
    rows, columns = task.rows, task.columns
    tile_rows = _even_share(rows.target, most_rows)
    tile_columns = round_up(_even_share(columns.target, most_columns), 8)
    tile, span = (tile_rows, tile_columns), (rows.span, columns.span)
    correlates = task.work == CORRELATE
    (table_rows, table_columns), (sum_rows, sum_columns) = (
        (tile, span) if correlates else ((rows.taps, columns.span), tile)
    )
    least_steps = ceil_div(table_columns + 15 + -columns.padding % 8, 16)
    group_steps = min(3, 2, key=lambda size: round_up(least_steps, size))
    steps = round_up(least_steps, group_steps)

    pitch = 32 * (_pairs(sum_columns) + steps - 1) + 16
    plane_bytes = max((tile_rows + rows.span - 1) * pitch, correlates * rows.span * _MOST_LAGS * 4)
    sizes = plane_bytes, table_rows * steps * 32, task.has_residual * tile_rows * tile_columns * 2
    # The last warp's fragments reach into rows that no sum needs.
    overrun = -sum_rows % 16 * pitch
    shared_bytes = warps * plane_bytes + 3 * (warps // 8) * _OCTET_SKEW
    shared_bytes += max(_TABLE_MARGIN_BYTES + warps * (sizes[1] + sizes[2]), overrun)
    if shared_bytes > card.shared_bytes:
        return None

    resident = resident_blocks(card, 32 * warps, _REGISTERS, shared_bytes)
    parts = parts_for(card, _jobs(task, *tile), ceil_div(task.filters, warps), resident)
    runs = _run(task, columns.source), _run(task, columns.target)
    tiling = Bands(warps, parts, *tile, steps, group_steps, pitch, *sizes, *runs, shared_bytes)
    name = f"banded {tile_rows}x{tile_columns} warps {warps} parts {parts}"
    return Kernel(
        microseconds(card, task, tiling),
        "depthwise_banded",
        name,
        tiling,
        parts,
        shared_bytes,
        whole.is_line,
    )


def takes(task: Task) -> bool:
    rows, columns = task.rows, task.columns
    if task.itemsize != 2 or task.work == BOTH:
        return False
    fits = task.work != CORRELATE or max(rows.span, columns.span) <= _MOST_LAGS
    return fits and task.multiplier == rows.stride == columns.stride == 1


def kernels(card: Card, task: Task) -> Iterator[Kernel]:
    if not takes(task):
        return
    choices = (8, 16) if _run(task, 1) == 0 else (4,)
    found = {kernel(card, task, warps, rows, 64) for warps in choices for rows in (32, 16)}
    found |= {kernel(card, task, choices[0], *tile) for tile in ((32, 32), (16, 32))}
    yield from filter(None, found)
