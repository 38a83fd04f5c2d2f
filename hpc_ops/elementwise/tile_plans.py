"""The launches of the transposing kernels, csrc/elementwise/transpose."""

import math
from collections.abc import Iterator, Sequence
from ctypes import Structure, c_int, c_int64, c_uint32
from typing import NamedTuple

from hpc_ops.elementwise.orders import broadcast_strides
from hpc_ops.elementwise.walks import MAX_DIMS, Dim, HostStruct, Placement, Walk, merged, walk
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import PACK_BYTES, ceil_div, round_up
from hpc_ops.runtime.plans import Plan

# In the order of `TransposeAlgorithm` in csrc/elementwise/transpose.h. To users, the last two
# are one algorithm, "swizzled".
_KERNELS = ("naive", "shared", "padded", "ragged", "swizzled")

# The edge of the teaching steps' tile.
_TILE = 64
_LARGE_SHARE = 128 * 1024
_LIGHT_THREADS = 384
# Up to so many tiles a multiprocessor, the teaching steps beat the ragged kernel's long start.
_PLAIN_TILES = 2.5
# The naive kernel takes so many rows in a single step.
_NAIVE_ROWS = 8


class Runs(Structure):
    _fields_ = (("joined", c_int), ("packs", c_int), ("packs_reciprocal", c_uint32))


class TransposePlan(HostStruct):
    _fields_ = (
        ("batches", c_int64),
        ("rows", c_int64),
        ("columns", c_int64),
        ("source_row_stride", c_int64),
        ("source_column_stride", c_int64),
        ("target_stride", c_int64),
        ("source_batches", Walk),
        ("target_batches", Walk),
        ("algorithm", c_int),
        ("item_bytes", c_int),
        ("shared_bytes", c_int),
        ("tile_batches", c_int),
        ("tile_rows", c_int),
        ("tile_columns", c_int),
        ("tiles_down", c_int),
        ("tiles_across", c_int),
        ("across_first", c_int),
        ("threads", c_int),
        ("source_runs", Runs),
        ("target_runs", Runs),
        ("pitch", c_int),
        ("swizzle_shift", c_int),
        ("rows_above", c_int),
        ("rows_reciprocal", c_uint32),
        ("area_reciprocal", c_uint32),
    )

    @property
    def tiles(self) -> int:
        return int(ceil_div(self.batches, self.tile_batches) * self.tiles_down * self.tiles_across)

    def is_light(self, card: Card) -> bool:
        """Whether the card takes all the tiles at once, so that their empty parts cost nothing."""
        return bool(self.tiles * self.threads <= _LIGHT_THREADS * card.multiprocessors)

    def is_efficient(self) -> bool:
        """Whether a tile is worth a block's launch, and both its sides fill their sectors."""
        height, width = min(self.tile_rows, self.rows), min(self.tile_columns, self.columns)
        area = self.tile_batches * height * width
        read = area if self.source_runs.joined else width
        written = area if self.target_runs.joined else height
        return area * self.item_bytes >= 1024 and min(read, written) * self.item_bytes >= 32

    def __str__(self) -> str:
        tile = f"{self.tile_batches}x{self.tile_rows}x{self.tile_columns}".removeprefix("1x")
        kind = "ragged " if _KERNELS[self.algorithm] == "ragged" else ""
        return kind + tile + (",across" if self.across_first else "")


class Axis(NamedTuple):
    size: int
    source_stride: int
    target_stride: int


class Matrices(NamedTuple):
    """A copy, as a batch of transposes. The target is dense along `rows`."""

    rows: Axis
    columns: Axis
    batches: list[Axis]

    @property
    def is_crosswise(self) -> bool:
        """Whether the source runs along the columns, so that reading it by rows wastes sectors."""
        return self.columns.size > 1 and 0 < self.columns.source_stride < self.rows.source_stride


def as_matrices(order: Sequence[int], shape: Sequence[int], source: Placement) -> Matrices:
    """The copy of `source` into a tensor of `shape` that is dense in `order`."""
    strides = broadcast_strides(source[0], source[1], len(shape))
    axes, span = [], 1
    for size, stride in merged([Dim(shape[dim], strides[dim]) for dim in reversed(order)]):
        axes.append(Axis(size, stride, span))
        span *= size
    rows, *others = axes
    columns = min(others, key=lambda axis: axis.source_stride or math.inf, default=Axis(1, 1, span))
    return Matrices(rows, columns, [axis for axis in others if axis is not columns])


def tile_plans(card: Card, matrices: Matrices, itemsize: int, aligned: bool) -> Iterator[Plan]:
    """Best first."""
    rows, columns, batches = matrices
    if len(batches) > MAX_DIMS:
        return
    total_bytes = math.prod(axis.size for axis in (rows, columns, *batches)) * itemsize
    # Large tiles make long runs in memory; small ones give every multiprocessor a share.
    share = total_bytes // card.multiprocessors
    pack_size, passed_over = PACK_BYTES // itemsize, []
    lengths = rows.size, columns.size, *(axis.source_stride for axis in (rows, *batches))
    if aligned and columns.source_stride == 1 and not any(n % pack_size for n in lengths):
        for squares in (16, 8) if share >= _LARGE_SHARE else (8, 16):
            edge = squares * pack_size
            covered = round_up(rows.size, edge) * round_up(columns.size, edge)
            for across_first in (False, True):
                launch = _tiled(matrices, "swizzled", itemsize, 1, edge, edge)
                launch.threads, launch.across_first = squares**2, across_first
                plan = Plan("swizzled", "the rows are whole packs", launch, 0, edge**2 * itemsize)
                is_light = squares == 8 and launch.is_light(card)
                if is_light or 4 * rows.size * columns.size >= 3 * covered:
                    yield plan
                else:
                    passed_over.append(plan)
    plain = {
        algorithm: Plan(
            algorithm,
            reason,
            _tiled(matrices, algorithm, itemsize, 1, _TILE, _TILE),
            0,
            shared_bytes,
        )
        for algorithm, reason, shared_bytes in (
            ("padded", "it takes any strides", _TILE * (_TILE * itemsize + 4)),
            ("shared", "it was asked for", _TILE**2 * itemsize),
            ("naive", "it was asked for", 0),
        )
    }
    if (tiles := plain["padded"].config.tiles) <= _PLAIN_TILES * card.multiprocessors:
        is_flat = rows.size <= _NAIVE_ROWS and tiles <= card.multiprocessors
        reason = "the tiles are so few that the shortest kernel wins"
        yield plain.pop("naive" if is_flat else "padded")._replace(reason=reason)
    if matrices.is_crosswise and columns.source_stride == 1:
        best = 16384 if min(rows.size, columns.size) < _TILE else 32768
        if share < _LARGE_SHARE:
            best = 8192 if share >= 16384 else 4096
        sizes = (best, 32768, 16384, 8192)
        ragged = (_ragged(matrices, itemsize, aligned, size // itemsize) for size in sizes)
        yield from {plan.name: plan for plan in ragged}.values()
    yield from passed_over
    yield from plain.values()


def _ragged(matrices: Matrices, itemsize: int, aligned: bool, budget: int) -> Plan:
    """A tile of about `budget` elements, stretched along the matrices if they are narrow."""
    rows, columns, batches = matrices
    pack_size, edge = PACK_BYTES // itemsize, math.isqrt(budget)
    straddles = not aligned or rows.size % pack_size != 0
    # A tall tile has fewer rows to share with the next, and may hold whole columns.
    stretch = 2 if straddles or rows.size < 3 * edge else 1

    def pitch_for(width: int) -> int:
        if width == rows.source_stride == columns.size:
            return width
        least = width + pack_size - 1  # No pack holds parts of two rows.
        return least + (rows.source_stride - least) % pack_size

    def piece(size: int, wanted: int) -> int:
        if 4 * size <= 5 * wanted:
            return size
        return min(size, round_up(ceil_div(size, max(2, round(size / wanted))), 2 * pack_size))

    def runs(joined: bool, lines: int, width: int) -> Runs:
        length = lines * width if joined else width
        packs = max(2, ceil_div(length + pack_size - 1, pack_size))
        return Runs(joined, packs, _reciprocal(packs))

    height = piece(rows.size, max(edge * stretch, budget // pitch_for(columns.size)))
    width = piece(columns.size, max(edge // stretch, budget // height))
    pitch, count = pitch_for(width), 1
    target_joined = height == rows.size == columns.target_stride
    is_stack = [axis[1:] for axis in batches] == [(height * width,) * 2]
    if is_stack and target_joined and pitch == width:
        count = max(1, min(batches[0].size, budget // (height * width)))
    launch = _tiled(matrices, "ragged", itemsize, count, height, width)
    launch.rows_above = pack_size - 1 if straddles and height < rows.size else 0
    lines = launch.rows_above + count * height
    launch.source_runs = runs(pitch == width, lines, width)
    launch.target_runs = runs(target_joined, count * width, height)
    launch.pitch = pitch
    # The swizzle takes the lowest bits in which neighbouring lanes differ. An odd pitch needs none.
    launch.swizzle_shift = 31 if pitch % 2 else max(3, (pitch & -pitch).bit_length() - 1)
    launch.rows_reciprocal, launch.area_reciprocal = map(_reciprocal, (height, height * width))
    launch.shared_bytes = round_up(lines * pitch * itemsize + PACK_BYTES, 128)
    return Plan("swizzled", "it takes any size and alignment", launch, 0, launch.shared_bytes)


def _reciprocal(divisor: int) -> int:
    """Exact while the dividend and the divisor are below 2^16."""
    return ceil_div(1 << 32, divisor)


def _tiled(
    matrices: Matrices, algorithm: str, itemsize: int, count: int, height: int, width: int
) -> TransposePlan:
    rows, columns, batches = matrices
    return TransposePlan(
        batches=math.prod(axis.size for axis in batches),
        rows=rows.size,
        columns=columns.size,
        source_row_stride=rows.source_stride,
        source_column_stride=columns.source_stride,
        target_stride=columns.target_stride,
        source_batches=walk(merged([Dim(a.size, a.source_stride) for a in batches]), itemsize),
        target_batches=walk(merged([Dim(a.size, a.target_stride) for a in batches]), itemsize),
        algorithm=_KERNELS.index(algorithm),
        item_bytes=itemsize,
        tile_batches=count,
        tile_rows=height,
        tile_columns=width,
        tiles_down=ceil_div(rows.size, height),
        tiles_across=ceil_div(columns.size, width),
        threads=256,
    )
