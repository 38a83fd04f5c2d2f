"""Small filters, held in the registers of threads that slide down strips of the image."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from hpc_ops.conv.formats import NHWC
from hpc_ops.conv.routes.depthwise.costs import (
    BYTES_PER_US,
    CYCLES_PER_US,
    LAUNCH_US,
    finishing_time,
    resident_blocks,
)
from hpc_ops.conv.routes.depthwise.task import BOTH, CORRELATE, FILTER, Kernel, Task, Window
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import PACK_BYTES, ceil_div, round_up

# Offsets within a strip's row are 32-bit.
_MOST_COLUMN_STRIDE = 2**24


class Shape(NamedTuple):
    cells: int
    channels: int
    registers: int


class Strips(NamedTuple):
    channels_last: bool
    cells: int
    band_rows: int
    thread_channels: int
    lanes: int
    threads: int
    strips: int
    bands: int
    tile_bands: int
    rows_ahead: int
    parts: int
    source_bytes: int
    target_bytes: int
    shared_bytes: int


# (work, the filter's rows, stride) -> cells and registers, as in csrc/conv/depthwise/sliding/launch.cuh.
_CHANNELS_LAST = {
    (FILTER, 1, 1): (8, 96),
    (CORRELATE, 1, 1): (8, 128),
    (BOTH, 1, 1): (8, 168),
    (FILTER, 3, 1): (7, 128),
    (CORRELATE, 3, 1): (7, 168),
    (BOTH, 3, 1): (7, 255),
    (FILTER, 3, 2): (4, 128),
    (FILTER, 3, -2): (4, 128),
    (CORRELATE, 3, 2): (4, 168),
    (FILTER, 5, 1): (7, 255),
    (CORRELATE, 5, 1): (7, 255),
    (FILTER, 5, 2): (4, 255),
    (FILTER, 5, -2): (4, 168),
    (CORRELATE, 5, 2): (4, 255),
    (FILTER, 7, 1): (7, 168),
    (CORRELATE, 7, 1): (7, 168),
}
_CHANNELS_FIRST = {
    (FILTER, 3, 1): 96,
    (CORRELATE, 3, 1): 96,
    (BOTH, 3, 1): 128,
    (FILTER, 3, 2): 128,
    (FILTER, 3, -2): 128,
    (CORRELATE, 3, 2): 128,
    (FILTER, 5, 1): 128,
    (CORRELATE, 5, 1): 128,
    (FILTER, 5, 2): 168,
    (FILTER, 5, -2): 128,
    (CORRELATE, 5, 2): 168,
    (FILTER, 7, 1): 168,
    (CORRELATE, 7, 1): 168,
}


def shapes(task: Task) -> list[Shape]:
    rows, columns = task.rows, task.columns
    plain = task.multiplier == rows.dilation == columns.dilation == 1
    square = rows.taps == columns.taps or (rows.taps == 1 and columns.taps <= 4)
    if not (plain and square and rows.stride == columns.stride):
        return []
    if task.work == BOTH and not (rows.reads_all and columns.reads_all):
        return []
    key = task.work, rows.taps, -rows.stride if task.transposed and rows.stride > 1 else rows.stride
    if task.format != NHWC:
        return [Shape(7, 1, _CHANNELS_FIRST[key])] if key in _CHANNELS_FIRST else []
    if key not in _CHANNELS_LAST or task.filters > _MOST_COLUMN_STRIDE:
        return []
    cells, registers = _CHANNELS_LAST[key]
    found = [Shape(cells, 1 if rows.taps == 7 else 4 // task.itemsize, registers)]
    return [shape for shape in found if task.filters % shape.channels == 0]


def cells(task: Task, window: Window) -> int:
    if not task.transposed or window.stride == 1:
        return window.target
    return ceil_div(window.target + (window.padding + window.taps // 2) % 2, 2)


def _has_dense_words(tensor: Tensor) -> bool:
    image, channel, row, column = tensor.stride()
    aligned = (tensor.data_ptr() | (image | row | column) * tensor.itemsize) % 4 == 0
    return channel == 1 and aligned and column <= _MOST_COLUMN_STRIDE


def _has_dense_images(tensor: Tensor) -> bool:
    _, _, height, width = tensor.shape
    return tensor.stride()[1:] == (height * width, width, 1)


def _sums_bytes(task: Task, channels: int, members: int) -> int:
    return 0 if task.work == FILTER else members * (channels * (task.taps + 1) | 1) * 4


def _weight_bytes(task: Task, channels: int) -> int:
    return round_up(channels * task.taps * task.itemsize, PACK_BYTES) + PACK_BYTES


def _kernel(card: Card, task: Task, shape: Shape, tiling: Strips, jobs: int, waves: int, is_stacked: bool) -> Kernel | None:
    if tiling.shared_bytes > card.shared_bytes:
        return None
    resident = resident_blocks(card, tiling.threads, shape.registers, tiling.shared_bytes)
    if not resident:
        return None
    groups = ceil_div(task.filters, tiling.lanes * shape.channels)
    rounds = ceil_div(jobs, max(waves * resident * card.multiprocessors // groups, 1))
    parts = ceil_div(jobs, rounds)
    steps = tiling.band_rows + ceil_div(task.rows.taps, task.rows.stride) - 1
    products = task.taps * shape.cells * shape.channels * (1 + (task.work == BOTH))
    cycles = tiling.band_rows * products + steps * 150 + 200
    blocks = ceil_div(groups * parts, card.multiprocessors)
    busy = blocks * (rounds * cycles + 600) * tiling.threads / 128 / CYCLES_PER_US
    waiting = ceil_div(blocks, resident) * rounds * (steps * 0.2 + 1)
    time = LAUNCH_US + (busy**3 + waiting**3 + (task.moved_bytes / BYTES_PER_US) ** 3) ** (1 / 3)
    time += finishing_time(task, parts)
    name = f"sliding {tiling.band_rows}x{shape.cells}x{shape.channels} lanes {tiling.lanes} threads {tiling.threads} parts {parts}"
    reads = _has_dense_words if tiling.channels_last else _has_dense_images
    tiling = tiling._replace(parts=parts)
    return Kernel(time, "depthwise_sliding", name, tiling, parts, tiling.shared_bytes, is_stacked, reads)


def channels_last(card: Card, whole: Task, shape: Shape, lanes: int, threads: int, bands: int, waves: int, ahead: int = 4) -> Kernel | None:
    task = whole.stacked()
    rows = cells(task, task.rows)
    band_rows = ceil_div(rows, bands)
    bands, strips = ceil_div(rows, band_rows), ceil_div(cells(task, task.columns), shape.cells)
    members, channels = threads // lanes, lanes * shape.channels
    shared_bytes = max(_sums_bytes(task, channels, members), _weight_bytes(task, channels))
    tiling = Strips(True, shape.cells, band_rows, shape.channels, lanes, threads, strips, bands, 0, ahead, 0, 0, 0, shared_bytes)
    jobs = ceil_div(task.images * bands * strips, members)
    return _kernel(card, task, shape, tiling, jobs, waves, whole.is_line)


def channels_first(card: Card, task: Task, shape: Shape, threads: int, bands: int, waves: int) -> Kernel | None:
    rows = cells(task, task.rows)
    band_rows = ceil_div(rows, bands)
    bands, strips = ceil_div(rows, band_rows), ceil_div(cells(task, task.columns), shape.cells)
    if strips > threads:
        return None
    tiles = ceil_div(bands, threads // strips)
    tile_bands = ceil_div(bands, tiles)
    members = tile_bands * strips
    lanes = min(threads // members, task.filters) if tiles == 1 else 1
    lanes = ceil_div(task.filters, ceil_div(task.filters, lanes))
    down, up = (1, task.rows.stride) if task.transposed else (task.rows.stride, 1)
    tile_rows = tile_bands * band_rows
    source_rows = (tile_rows + ceil_div(task.rows.taps, task.rows.stride) - 1) * down
    source_rows = task.rows.source if lanes > 1 else min(source_rows, task.rows.source)
    source_bytes, target_bytes = (
        round_up(lanes * elements * task.itemsize, PACK_BYTES) + PACK_BYTES
        for elements in (source_rows * task.columns.source, min(tile_rows * up, task.rows.target) * task.columns.target)
    )
    targets = (1 + (task.work == BOTH or task.has_residual)) * target_bytes
    if task.work != CORRELATE:
        target_bytes = max(target_bytes, _weight_bytes(task, lanes))
        targets = (1 + (task.work == BOTH or task.has_residual)) * target_bytes
    shared_bytes = max(source_bytes + targets, _sums_bytes(task, lanes, members))
    threads = round_up(lanes * members, 32)
    tiling = Strips(False, shape.cells, band_rows, 1, lanes, threads, strips, bands, tile_bands, 0, 0, source_bytes, target_bytes, shared_bytes)
    return _kernel(card, task, shape, tiling, task.images * ceil_div(bands, tile_bands), waves, False)


def kernels(card: Card, task: Task) -> Iterator[Kernel]:
    rows = cells(task.stacked(), task.stacked().rows)
    counts = {ceil_div(rows, band_rows) for band_rows in (1, 4, 7, 14, 56)}
    found = set()
    for shape in shapes(task):
        for bands in counts:
            if task.format == NHWC:
                lanes = min(task.filters // shape.channels, 32)
                found.add(channels_last(card, task, shape, lanes, 128, bands, 1))
            else:
                found.add(channels_first(card, task, shape, 128, bands, 1))
    yield from filter(None, found)
