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

# In the order of `TransposeAlgorithm` in csrc/elementwise/transpose.h.
ALGORITHMS = ("naive", "shared", "padded", "ragged", "swizzled")

# The edge of the teaching steps' tile.
_TILE = 64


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
        ("band", c_int),
        ("skew", c_int),
        ("threads", c_int),
        ("source_runs", Runs),
        ("target_runs", Runs),
        ("pitch", c_int),
        ("swizzle_shift", c_int),
        ("rows_above", c_int),
        ("rows_reciprocal", c_uint32),
        ("area_reciprocal", c_uint32),
    )

    def is_efficient(self) -> bool:
        """Whether a tile is worth a block's launch, and both its sides fill their sectors."""
        height, width = min(self.tile_rows, self.rows), min(self.tile_columns, self.columns)
        area = self.tile_batches * height * width
        read = area if self.source_runs.joined else width
        written = area if self.target_runs.joined else height
        return area * self.item_bytes >= 1024 and min(read, written) * self.item_bytes >= 32

    def __str__(self) -> str:
        return f"{self.tile_batches}x{self.tile_rows}x{self.tile_columns}".removeprefix("1x")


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
    is_large = total_bytes >= card.multiprocessors << 17
    ragged: dict[str, Plan] = {}
    if matrices.is_crosswise and columns.source_stride == 1:
        for tile_bytes in (32768, 16384, 8192) if is_large else (4096, 8192, 16384):
            plan = _ragged(matrices, itemsize, aligned, tile_bytes // itemsize)
            ragged[plan.name] = plan
    swizzled = []
    pack_size = PACK_BYTES // itemsize
    lengths = rows.size, columns.size, *(axis.source_stride for axis in (rows, *batches))
    if aligned and columns.source_stride == 1 and not any(n % pack_size for n in lengths):
        for edge in (16 * pack_size, 8 * pack_size)[:: 1 if is_large else -1]:
            launch = _tiled(matrices, "swizzled", itemsize, 1, edge, edge)
            launch.threads = (edge // pack_size) ** 2
            plan = Plan("swizzled", "the rows are whole packs", launch, 0, edge**2 * itemsize)
            covered = round_up(rows.size, edge) * round_up(columns.size, edge)
            if 4 * rows.size * columns.size >= 3 * covered:
                yield plan
            else:
                swizzled.append(plan)
    yield from (*ragged.values(), *swizzled)
    for algorithm, reason, shared_bytes in (
        ("padded", "it takes any strides", _TILE * (_TILE * itemsize + 4)),
        ("shared", "it was asked for", _TILE**2 * itemsize),
        ("naive", "it was asked for", 0),
    ):
        launch = _tiled(matrices, algorithm, itemsize, 1, _TILE, _TILE)
        yield Plan(algorithm, reason, launch, 0, shared_bytes)


def _ragged(matrices: Matrices, itemsize: int, aligned: bool, budget: int, tall: float = 1) -> Plan:
    """A tile of about `budget` elements: square, unless the matrices are narrower than that."""
    rows, columns, batches = matrices
    pack_size, edge = PACK_BYTES // itemsize, math.isqrt(budget)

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

    height = piece(rows.size, max(int(edge * tall), budget // pitch_for(columns.size)))
    width = piece(columns.size, max(int(edge / tall), budget // height))
    pitch, count = pitch_for(width), 1
    target_joined = height == rows.size == columns.target_stride
    is_stack = [axis[1:] for axis in batches] == [(height * width,) * 2]
    if is_stack and target_joined and pitch == width:
        count = max(1, min(batches[0].size, budget // (height * width)))
    launch = _tiled(matrices, "ragged", itemsize, count, height, width)
    launch.source_runs = runs(pitch == width, count * height, width)
    launch.target_runs = runs(target_joined, count * width, height)
    launch.pitch = pitch
    # The swizzle takes the lowest bits in which neighbouring lanes differ. An odd pitch needs none.
    launch.swizzle_shift = 31 if pitch % 2 else max(3, (pitch & -pitch).bit_length() - 1)
    if launch.tiles_down > 1 and (rows.size % pack_size or not aligned):
        launch.rows_above = pack_size - 1
    launch.rows_reciprocal, launch.area_reciprocal = map(_reciprocal, (height, height * width))
    lines = launch.rows_above + count * height
    launch.shared_bytes = round_up(lines * pitch * itemsize + PACK_BYTES, 128)
    return Plan("ragged", "it takes any size and alignment", launch, 0, launch.shared_bytes)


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
        algorithm=ALGORITHMS.index(algorithm),
        item_bytes=itemsize,
        tile_batches=count,
        tile_rows=height,
        tile_columns=width,
        tiles_down=ceil_div(rows.size, height),
        tiles_across=ceil_div(columns.size, width),
        band=ceil_div(rows.size, height),
        threads=256,
    )
