"""Filters of up to 7 x 8 at stride 1 on tensor cores, by warps that roll down strips of rows."""

from collections.abc import Iterator
from typing import NamedTuple

from hpc_ops.conv.formats import NHWC
from hpc_ops.conv.routes.depthwise.costs import (
    BYTES_PER_US,
    LAUNCH_US,
    finishing_time,
    resident_blocks,
)
from hpc_ops.conv.routes.depthwise.task import BOTH, Kernel, Task, Window
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import PACK_BYTES, ceil_div, round_up

_MOST_ROWS, _STRIP_COLUMNS, _STRIPS = 7, 8, 16
_WARP_CHANNELS, _WARP_BYTES = 4, 8 * 73 * PACK_BYTES


class Mosaic(NamedTuple):
    warps: int
    parts: int
    part_rows: int
    row_period: int
    column_period: int
    panels: int
    shared_bytes: int


class Stacks(NamedTuple):
    warps: int
    parts: int
    images: int
    strips: int
    band_rows: int
    bands: int
    tile_bands: int
    source_bytes: int
    target_bytes: int
    shared_bytes: int


def _period(window: Window) -> int:
    """How far apart images may stand, so that the gap is the padding of both its neighbours."""
    source, target, taps, _, padding, _ = window
    return max(source + max(padding, 0), target + max(taps - 1 - padding, 0))


def mosaic(card: Card, task: Task, warps: int, waves: int = 1) -> Kernel | None:
    row_period, column_period = _period(task.rows), _period(task.columns)
    panels = ceil_div(task.images * column_period, _STRIPS * _STRIP_COLUMNS)
    rows, groups = panels * row_period, ceil_div(task.filters, warps * _WARP_CHANNELS)
    if task.filters % 8 or max(task.images * column_period, rows) >= 2**30:
        return None
    shared_bytes = warps * _WARP_BYTES
    resident = resident_blocks(card, 32 * warps, 255 if task.rows.taps > 3 else 168, shared_bytes)
    part_rows = ceil_div(rows, max(waves * resident * card.multiprocessors // groups, 1))
    parts = ceil_div(rows, part_rows)
    busy = ceil_div(groups * parts, resident * card.multiprocessors) * (part_rows + 7) * 0.45
    time = LAUNCH_US + 2 + max(busy, task.moved_bytes / BYTES_PER_US) + finishing_time(task, parts)
    tiling = Mosaic(warps, parts, part_rows, row_period, column_period, panels, shared_bytes)
    return Kernel(time, "depthwise_mosaic", f"mosaic warps {warps} parts {parts}", tiling, parts, shared_bytes)


def stacks(card: Card, task: Task, warps: int, images: int, bands: int, tile_bands: int, waves: int = 1) -> Kernel | None:
    """`warps` and `images` are powers of two."""
    rows, columns = task.rows, task.columns
    band_rows = ceil_div(rows.target, bands)
    bands, strips = ceil_div(rows.target, band_rows), ceil_div(columns.target, _STRIP_COLUMNS)
    tile_bands = min(tile_bands, bands)
    warps = warps if tile_bands == bands else 1
    tile_rows = tile_bands * band_rows
    source_rows = rows.source if warps > 1 else min(tile_rows + rows.taps - 1, rows.source)
    # An odd count of packs starts each image in other banks.
    source_bytes, target_bytes = (
        round_up(warps * elements * 2, PACK_BYTES) + PACK_BYTES | PACK_BYTES
        for elements in (source_rows * columns.source, min(tile_rows, rows.target) * columns.target)
    )
    shared_bytes = images * (source_bytes + target_bytes)
    if shared_bytes > card.shared_bytes:
        return None
    resident = resident_blocks(card, 32 * warps, 128, shared_bytes)
    groups, jobs = ceil_div(task.filters, warps), ceil_div(task.images, images) * ceil_div(bands, tile_bands)
    rounds = ceil_div(jobs, max(waves * resident * card.multiprocessors // groups, 1))
    parts = ceil_div(jobs, rounds)
    steps = ceil_div(images * tile_bands * strips, _STRIPS) * (band_rows + rows.taps + 4)
    busy = ceil_div(groups * parts, card.multiprocessors) * warps * rounds * steps * 0.012
    time = LAUNCH_US + 2 + max(busy, task.moved_bytes / BYTES_PER_US) + finishing_time(task, parts)
    tiling = Stacks(warps, parts, images, strips, band_rows, bands, tile_bands, source_bytes, target_bytes, shared_bytes)
    name = f"stacks {images}x{tile_bands}x{band_rows} warps {warps} parts {parts}"
    return Kernel(time, "depthwise_stacks", name, tiling, parts, shared_bytes)


def takes(task: Task) -> bool:
    rows, columns = task.rows, task.columns
    plain = task.multiplier == rows.stride == columns.stride == rows.dilation == columns.dilation == 1
    fits = 1 < rows.taps <= _MOST_ROWS and columns.taps <= _STRIP_COLUMNS
    return plain and fits and task.itemsize == 2 and task.work != BOTH


def kernels(card: Card, task: Task) -> Iterator[Kernel]:
    if takes(task) and task.format == NHWC:
        yield from filter(None, (mosaic(card, task, warps) for warps in (4, 8)))
