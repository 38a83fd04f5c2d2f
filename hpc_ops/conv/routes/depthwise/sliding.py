"""Small filters, held in the registers of threads that slide down strips of the image."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from torch import Tensor

from hpc_ops.conv.formats import NHWC
from hpc_ops.conv.routes.depthwise.costs import (
    ALL_WAVES,
    Rates,
    estimate,
    parts_for,
    resident_blocks,
)
from hpc_ops.conv.routes.depthwise.task import (
    BOTH,
    CORRELATE,
    FILTER,
    Kernel,
    Task,
    Window,
    run_bytes,
)
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import ceil_div, round_up

# Offsets within a strip's row are 32-bit.
_MOST_COLUMN_STRIDE = 2**24
_ROWS_AHEAD = 2
_LAST_RATES: Rates = (
    (1.89, 2.1, 0.0112, 5.63),
    (0.0724, 0.0, 0.182, 0.243, 0.0519, 0.0728, 0.0193),
    (0.0, 0.0, 0.0, 0.0, 0.205, 0.0, 0.103),
    (0.31, 0.0, 0.0629, 0.0, 0.0763, 0.0148, 0.0545, 0.0, 0.0218, 0.0713),
)
_FIRST_RATES: Rates = (
    (2.11, 2.34, 0.0211, 2.2),
    (0.114, 0.0109, 0.158, 0.0, 0.0473, 0.0758, 0.0174),
    (0.0, 0.0, 0.0, 0.0, 0.0488, 0.0561, 0.114),
    (0.31, 0.0243, 0.605, 0.0, 0.0, 0.0, 0.0624, 0.0, 0.0, 0.0482),
)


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


# The shapes of csrc/conv/depthwise/sliding/launch.cuh, by work, filter rows and stride: their cells
# and registers with channels last, and their registers with channels first.
_COMPILED = {
    (FILTER, 1, 1): (8, 96, 0),
    (CORRELATE, 1, 1): (8, 128, 0),
    (BOTH, 1, 1): (8, 168, 0),
    (FILTER, 3, 1): (7, 128, 96),
    (CORRELATE, 3, 1): (7, 168, 96),
    (BOTH, 3, 1): (7, 255, 128),
    (FILTER, 3, 2): (4, 128, 128),
    (FILTER, 3, -2): (4, 128, 128),
    (CORRELATE, 3, 2): (4, 168, 128),
    (FILTER, 5, 1): (7, 255, 128),
    (CORRELATE, 5, 1): (7, 255, 128),
    (FILTER, 5, 2): (4, 255, 168),
    (FILTER, 5, -2): (4, 168, 128),
    (CORRELATE, 5, 2): (4, 255, 168),
    (FILTER, 7, 1): (7, 168, 168),
    (CORRELATE, 7, 1): (7, 168, 168),
}


def shape_of(task: Task) -> Shape | None:
    rows, columns = task.rows, task.columns
    plain = task.multiplier == rows.dilation == columns.dilation == 1
    square = rows.taps == columns.taps or (rows.taps == 1 and columns.taps <= 4)
    if not (plain and square and rows.stride == columns.stride):
        return None
    if task.work == BOTH and not (rows.reads_all and columns.reads_all):
        return None
    key = task.work, rows.taps, -rows.stride if task.transposed and rows.stride > 1 else rows.stride
    if key not in _COMPILED:
        return None
    cells, registers, first_registers = _COMPILED[key]
    if task.format != NHWC:
        return Shape(7, 1, first_registers) if first_registers else None
    channels = 1 if rows.taps == 7 else 4 // task.itemsize
    if task.filters % channels or task.filters > _MOST_COLUMN_STRIDE:
        return None
    if key == (CORRELATE, 7, 1) and task.itemsize == 2:
        registers = 255
    return Shape(cells, channels, registers)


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


def _cut(task: Task, shape: Shape, most_rows: int) -> tuple[int, int, int]:
    """The rows of a band, and an image's bands and strips."""
    rows = cells(task, task.rows)
    bands = ceil_div(rows, most_rows)
    return ceil_div(rows, bands), bands, ceil_div(cells(task, task.columns), shape.cells)


def _jobs(task: Task, tiling: Strips) -> int:
    if tiling.channels_last:
        return ceil_div(task.images * tiling.bands * tiling.strips, tiling.threads // tiling.lanes)
    return task.images * ceil_div(tiling.bands, tiling.tile_bands)


def microseconds(card: Card, task: Task, shape: Shape, tiling: Strips) -> float:
    last, cells, rows, channels, lanes, threads, strips, _, tile_bands, _, parts = tiling[:11]
    resident = resident_blocks(card, threads, shape.registers, tiling.shared_bytes)
    groups = ceil_div(task.filters, lanes * channels)
    blocks = ceil_div(groups * parts, card.multiprocessors)
    rounds, waves = ceil_div(_jobs(task, tiling), parts), ceil_div(blocks, resident)
    stride, sums = task.rows.stride, task.work != FILTER
    halo, weights = ceil_div(task.rows.taps, stride) - 1, task.taps * channels
    steps = rounds * (rows + halo)
    accesses = steps * (cells * (stride * stride + 1) + task.columns.taps) / 10
    products = rounds * rows * weights * cells * (1 + (task.work == BOTH)) / 100
    members = threads // lanes if last else tile_bands * strips
    share, adding = ceil_div(blocks * threads, 128), sums * weights * members * lanes / threads
    busy = 1, weights / 10, adding / 10, rounds, accesses, products, sums * products
    waiting = 1, weights / 10, sums * members / 10, rounds, steps, accesses, products
    run = min(lanes * channels, task.filters) * task.itemsize
    is_cut = last and lanes * channels < task.filters
    moving = (
        1,
        task.work == BOTH,
        halo / (rows if last else rows * tile_bands),
        1 - 1 / rounds,
        is_cut * 32 / run,
        is_cut and (run | task.filters * task.itemsize) % 64 > 0,
        256 / (min(blocks, resident) * members * lanes),
        threads / 256,
        (not sums) * min(steps, 56) / 56,
        waves * resident * card.multiprocessors / (groups * parts) - 1 if waves > 1 else 0,
    )
    return estimate(
        _LAST_RATES if last else _FIRST_RATES,
        task,
        parts,
        tuple([share * term for term in busy]),
        tuple([waves * term for term in waiting]),
        moving,
    )


def _kernels(
    card: Card, whole: Task, task: Task, shape: Shape, tiling: Strips, waves: tuple[int, ...]
) -> Iterator[Kernel]:
    resident = resident_blocks(card, tiling.threads, shape.registers, tiling.shared_bytes)
    if not resident:
        return
    jobs, groups = _jobs(task, tiling), ceil_div(task.filters, tiling.lanes * shape.channels)
    reads = _has_dense_words if tiling.channels_last else _has_dense_images
    name = f"sliding {tiling.band_rows}x{tiling.cells} lanes {tiling.lanes} of {tiling.threads}"
    for parts in {parts_for(card, jobs, groups, count * resident) for count in waves}:
        shared = Strips(*tiling[:10], parts, *tiling[11:])
        time = microseconds(card, task, shape, shared)
        yield Kernel(
            time,
            "depthwise_sliding",
            f"{name} parts {parts}",
            shared,
            parts,
            tiling.shared_bytes,
            whole is not task,
            reads,
        )


def channels_last(task: Task, shape: Shape, lanes: int, threads: int, most_rows: int) -> Strips:
    band_rows, bands, strips = _cut(task, shape, most_rows)
    channels = lanes * shape.channels
    return Strips(
        channels_last=True,
        cells=shape.cells,
        band_rows=band_rows,
        thread_channels=shape.channels,
        lanes=lanes,
        threads=threads,
        strips=strips,
        bands=bands,
        tile_bands=0,
        rows_ahead=_ROWS_AHEAD if band_rows > 2 else 0,
        parts=0,
        source_bytes=0,
        target_bytes=0,
        shared_bytes=max(
            _sums_bytes(task, channels, threads // lanes), run_bytes(task, channels * task.taps)
        ),
    )


def channels_first(task: Task, shape: Shape, threads: int, most_rows: int) -> Strips:
    rows, columns = task.rows, task.columns
    band_rows, bands, strips = _cut(task, shape, most_rows)
    tiles = ceil_div(bands, max(threads // strips, 1))
    tile_bands = ceil_div(bands, tiles)
    members, tile_rows = tile_bands * strips, tile_bands * band_rows
    lanes = max(threads // members, 1) if tiles == 1 else 1
    lanes = ceil_div(task.filters, ceil_div(task.filters, lanes))
    down, up = (1, rows.stride) if task.transposed else (rows.stride, 1)
    source_rows = (tile_rows + ceil_div(rows.taps, rows.stride) - 1) * down
    source_rows = rows.source if lanes > 1 else min(source_rows, rows.source)
    # The weights pass through the target's room.
    target = max(min(tile_rows * up, rows.target) * columns.target, task.taps)
    source_bytes = run_bytes(task, lanes * source_rows * columns.source)
    target_bytes = run_bytes(task, lanes * target)
    rooms = source_bytes + (1 + (task.work == BOTH or task.has_residual)) * target_bytes
    return Strips(
        channels_last=False,
        cells=shape.cells,
        band_rows=band_rows,
        thread_channels=1,
        lanes=lanes,
        threads=round_up(lanes * members, 32),
        strips=strips,
        bands=bands,
        tile_bands=tile_bands,
        rows_ahead=0,
        parts=0,
        source_bytes=source_bytes,
        target_bytes=target_bytes,
        shared_bytes=max(rooms, _sums_bytes(task, lanes, members)),
    )


@cache
def _blocks(words: int, is_small: bool) -> set[tuple[int, int]]:
    """The lanes and threads of blocks for this many words of channels, with few threads idle."""

    def filled(lanes: int) -> set[tuple[int, int]]:
        sizes = 128, 160, 192, 224, 256
        fullest = min(sizes, key=lambda size: size % lanes / size)
        return {
            (lanes, next((size for size in sizes if size % lanes <= size / 10), fullest)),
            (lanes, fullest),
        }

    def cut(*choices: int) -> set[tuple[int, int]]:
        return filled(min(words, min(choices, key=lambda lanes: round_up(words, lanes))))

    if is_small:
        return cut(8) | cut(16, 32, 24, 8)
    return cut(32, 16, 48, 40, 24) | (filled(words) if words <= 128 else cut(64, 48, 16))


def kernels(card: Card, whole: Task) -> Iterator[Kernel]:
    shape = shape_of(whole)
    if shape is None:
        return
    task = whole.stacked() if whole.format == NHWC else whole
    _, rows, strips = _cut(task, shape, 1)
    words = task.filters // shape.channels
    # The rows for each thread, if the card is just full.
    filling = task.images * rows * strips * words / (384 * card.multiprocessors)
    heights: tuple[int, ...] = (
        (1, 2, 4) if filling < 3 else (4, 7, 14) if filling < 14 else (7, 14, 56)
    )
    waves: tuple[int, ...] = (1, ALL_WAVES) if task.work == FILTER else (1, 3)
    if task.format == NHWC:
        blocks = _blocks(words, filling < 3)
        if filling >= 42 and task.work == FILTER and task.taps <= 9:
            # Bound by memory alone: small, short-lived blocks pass through it most nearly in order.
            widest = min(blocks, key=lambda block: (-block[0], block[1]))
            tiling = channels_last(task, shape, *widest, 7)._replace(rows_ahead=_ROWS_AHEAD + 1)
            yield from _kernels(card, whole, task, shape, tiling, (ALL_WAVES,))
            return
        tilings = {channels_last(task, shape, *block, most) for block in blocks for most in heights}
    else:
        heights = heights if filling < 14 else (4, 7, 14)
        tilings = {
            channels_first(task, shape, size, most) for size in (64, 128) for most in heights
        }
    for tiling in tilings:
        yield from _kernels(card, whole, task, shape, tiling, waves)
