"""Filters of any size at stride 1, as products with banded matrices on tensor cores."""

from collections.abc import Iterator
from typing import NamedTuple

from hpc_ops.conv.formats import NHWC
from hpc_ops.conv.routes.depthwise.costs import (
    BYTES_PER_US,
    CYCLES_PER_US,
    LAUNCH_US,
    finishing_time,
    resident_blocks,
)
from hpc_ops.conv.routes.depthwise.task import BOTH, CORRELATE, Kernel, Task
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import ceil_div, round_up

_REGISTERS = 128
# A weight's gradient holds this many lags in each direction.
_MOST_LAGS = 32
_TABLE_MARGIN_BYTES, _OCTET_SKEW = 48, 64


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


def kernel(card: Card, whole: Task, warps: int, most_rows: int, most_columns: int, waves: int = 1) -> Kernel | None:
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
    pairs = ceil_div(sum_columns, 16) if sum_columns <= 32 else 4

    pitch = 32 * (pairs + steps - 1) + 16
    plane_bytes = max((tile_rows + rows.span - 1) * pitch, correlates * rows.span * _MOST_LAGS * 4)
    sizes = plane_bytes, table_rows * steps * 32, task.has_residual * tile_rows * tile_columns * 2
    # The last warp's fragments reach into rows that no sum needs.
    overrun = -sum_rows % 16 * pitch
    shared_bytes = warps * plane_bytes + 3 * (warps // 8) * _OCTET_SKEW
    shared_bytes += max(_TABLE_MARGIN_BYTES + warps * (sizes[1] + sizes[2]), overrun)
    if shared_bytes > card.shared_bytes:
        return None

    resident = resident_blocks(card, 32 * warps, _REGISTERS, shared_bytes)
    groups = ceil_div(task.filters, warps)
    jobs = task.images * ceil_div(rows.target, tile_rows) * ceil_div(columns.target, tile_columns)
    rounds = ceil_div(jobs, max(waves * resident * card.multiprocessors // groups, 1))
    parts = ceil_div(jobs, rounds)
    runs = _run(task, columns.source), _run(task, columns.target)

    loads = ceil_div(sum_rows, 16) * (pairs + group_steps - 1) * 4 + 4 * group_steps + 2
    moved = plane_bytes / 2 + tile_rows * tile_columns
    cycles = warps * (table_rows * steps // group_steps * loads + moved / (8 if runs[0] != 1 else 2))
    blocks = ceil_div(groups * parts, card.multiprocessors)
    busy = rounds * (blocks * cycles / CYCLES_PER_US + ceil_div(blocks, resident) * 2.0)
    time = LAUNCH_US + 1.5 + max(busy, task.moved_bytes / BYTES_PER_US) + finishing_time(task, parts)
    tiling = Bands(warps, parts, *tile, steps, group_steps, pitch, *sizes, *runs, shared_bytes)
    name = f"banded {tile_rows}x{tile_columns} warps {warps} parts {parts}"
    return Kernel(time, "depthwise_banded", name, tiling, parts, shared_bytes, whole.is_line)


def takes(task: Task) -> bool:
    rows, columns = task.rows, task.columns
    if task.itemsize != 2 or task.work == BOTH:
        return False
    fits = task.work != CORRELATE or max(rows.span, columns.span) <= _MOST_LAGS
    return fits and task.multiplier == rows.stride == columns.stride == 1


def kernels(card: Card, task: Task) -> Iterator[Kernel]:
    if not takes(task):
        return
    choices = (8, 16) if _run(task, 1) == 0 else (2, 4)
    tiles = (32, 64), (16, 64), (16, 32), (16, 16)
    found = {kernel(card, task, warps, *tile) for warps in choices for tile in tiles}
    yield from filter(None, found)
