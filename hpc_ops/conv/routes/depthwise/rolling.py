"""Filters of up to 7 x 8 at stride 1 on tensor cores, by warps that roll down strips of rows."""

from collections.abc import Iterator
from typing import NamedTuple

from hpc_ops.conv.formats import NHWC
from hpc_ops.conv.routes.depthwise.costs import Rates, estimate, parts_for, resident_blocks
from hpc_ops.conv.routes.depthwise.task import BOTH, CORRELATE, Kernel, Task, Window, run_bytes
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import PACK_BYTES, ceil_div

_MOST_ROWS, _STRIP_COLUMNS, _STRIPS = 7, 8, 16
_WARP_CHANNELS, _WARP_BYTES = 4, 8 * 73 * PACK_BYTES
# Places in the mosaic are 32-bit.
_MOST_PLACES = 2**30
_STACK_REGISTERS, _MOST_BAND_ROWS = 128, 28
_MOSAIC_RATES: Rates = (
    (0.0, 0.814, 0.00634, 17.4),
    (0.0, 0.0835, 0.0289),
    (1.52, 0.47, 0.0418),
    (0.31, 0.804, 0.0),
)
_STACK_RATES: Rates = (
    (2.38, 1.74, 0.0, 18.7),
    (0.285, 0.143, 0.0263, 0.0621, 0.0104, 0.0189),
    (0.0, 0.0, 0.0, 0.13, 0.0),
    (0.31, 0.0, 1.89),
)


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


def _mosaic_blocks(card: Card, task: Task, warps: int) -> int:
    return resident_blocks(
        card, 32 * warps, 255 if task.rows.taps > 3 else 128, warps * _WARP_BYTES
    )


def mosaic_time(card: Card, task: Task, tiling: Mosaic) -> float:
    warps, parts = tiling.warps, tiling.parts
    groups = ceil_div(task.filters, warps * _WARP_CHANNELS)
    blocks, steps = (
        ceil_div(groups * parts, card.multiprocessors),
        tiling.part_rows + task.rows.taps,
    )
    share, waves = blocks * warps, ceil_div(blocks, _mosaic_blocks(card, task, warps))
    busy = share, share * steps, share * steps * task.rows.taps / 10
    waiting = waves, waves * steps, waves * steps * task.rows.taps / 10
    moving = 1, task.rows.taps / tiling.part_rows, warps == 2
    return estimate(_MOSAIC_RATES, task, parts, busy, waiting, moving)


def mosaic(card: Card, task: Task, warps: int) -> Iterator[Kernel]:
    row_period, column_period = _period(task.rows), _period(task.columns)
    panels = ceil_div(task.images * column_period, _STRIPS * _STRIP_COLUMNS)
    rows, groups = panels * row_period, ceil_div(task.filters, warps * _WARP_CHANNELS)
    if task.filters % 8 or max(task.images * column_period, rows) >= _MOST_PLACES:
        return
    parts = parts_for(card, rows, groups, _mosaic_blocks(card, task, warps))
    periods, shared_bytes = (row_period, column_period), warps * _WARP_BYTES
    tiling = Mosaic(warps, parts, ceil_div(rows, parts), *periods, panels, shared_bytes)
    name = f"mosaic warps {warps} parts {parts}"
    yield Kernel(
        mosaic_time(card, task, tiling), "depthwise_mosaic", name, tiling, parts, shared_bytes
    )


def stacks_time(card: Card, task: Task, tiling: Stacks) -> float:
    warps, parts, images, strips, band_rows, bands, tile_bands, source_bytes, _, shared_bytes = (
        tiling
    )
    resident = resident_blocks(card, 32 * warps, _STACK_REGISTERS, shared_bytes)
    blocks = ceil_div(ceil_div(task.filters, warps) * parts, card.multiprocessors)
    rounds = ceil_div(ceil_div(task.images, images) * ceil_div(bands, tile_bands), parts)
    passes = rounds * ceil_div(images * tile_bands * strips, _STRIPS)
    steps = passes * (band_rows + task.rows.taps - 1)
    copies = (
        rounds * ceil_div(images, warps) * ceil_div(source_bytes * min(images, warps), 512 * warps)
    )
    share, waves = ceil_div(blocks * warps, 4), ceil_div(blocks, resident)
    sums = task.work == CORRELATE
    busy = 1, passes, copies, steps, sums * steps, steps * task.rows.taps / 10
    waiting = 1, rounds, copies, steps, sums * steps
    moving = 1, (tile_bands < bands) * task.rows.taps / (tile_bands * band_rows), 128 / source_bytes
    return estimate(
        _STACK_RATES,
        task,
        parts,
        tuple([share * term for term in busy]),
        tuple([waves * term for term in waiting]),
        moving,
    )


def stacks(card: Card, task: Task, warps: int, images: int) -> Iterator[Kernel]:
    """`warps` and `images` are powers of two."""
    rows, columns = task.rows, task.columns
    strips = ceil_div(columns.target, _STRIP_COLUMNS)
    tile_bands = max(_STRIPS // (images * strips), 1)
    tiles = ceil_div(rows.target, tile_bands * _MOST_BAND_ROWS)
    band_rows = ceil_div(rows.target, tiles * tile_bands)
    bands = ceil_div(rows.target, band_rows)
    tile_bands, warps = min(tile_bands, bands), warps if tile_bands >= bands else 1
    tile_rows = tile_bands * band_rows
    source_rows = rows.source if warps > 1 else min(tile_rows + rows.taps - 1, rows.source)
    # An odd count of packs starts each image in other banks.
    source_bytes = run_bytes(task, warps * source_rows * columns.source) | PACK_BYTES
    target_bytes = (
        run_bytes(task, warps * min(tile_rows, rows.target) * columns.target) | PACK_BYTES
    )
    shared_bytes = images * (source_bytes + target_bytes)
    resident = resident_blocks(card, 32 * warps, _STACK_REGISTERS, shared_bytes)
    if not resident:
        return
    groups, jobs = (
        ceil_div(task.filters, warps),
        ceil_div(task.images, images) * ceil_div(bands, tile_bands),
    )
    cut = images, strips, band_rows, bands, tile_bands
    for parts in {parts_for(card, jobs, groups, waves * resident) for waves in (1, 4)}:
        tiling = Stacks(warps, parts, *cut, source_bytes, target_bytes, shared_bytes)
        name = f"stacks {images}x{tile_rows} warps {warps} parts {parts}"
        yield Kernel(
            stacks_time(card, task, tiling), "depthwise_stacks", name, tiling, parts, shared_bytes
        )


def takes(task: Task) -> bool:
    rows, columns = task.rows, task.columns
    plain = (
        task.multiplier == rows.stride == columns.stride == rows.dilation == columns.dilation == 1
    )
    fits = 1 < rows.taps <= _MOST_ROWS and columns.taps <= _STRIP_COLUMNS
    return plain and fits and task.itemsize == 2 and task.work != BOTH


def kernels(card: Card, task: Task) -> Iterator[Kernel]:
    if not takes(task):
        return
    if task.format == NHWC:
        yield from mosaic(card, task, 4)
        yield from mosaic(card, task, 8)
        return
    room = min(_STRIPS // ceil_div(task.columns.target, _STRIP_COLUMNS), task.images)
    most = 1 << max(room.bit_length() - 1, 0)
    for images in {most, max(most // 2, 1)}:
        for warps in (2, 4) if most < 8 else (4, 8) if most == 8 else (8,):
            yield from stacks(card, task, warps, images)
