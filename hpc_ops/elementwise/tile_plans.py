"""The launches of the transposing kernels, csrc/elementwise/transpose."""

import math
from collections.abc import Iterator, Sequence
from ctypes import c_int, c_int64
from typing import NamedTuple

from hpc_ops.elementwise.orders import broadcast_strides
from hpc_ops.elementwise.walks import MAX_DIMS, Dim, HostStruct, Placement, Walk, merged, walk
from hpc_ops.runtime.layout import PACK_BYTES
from hpc_ops.runtime.plans import Plan

# In the order of `TransposeAlgorithm` in csrc/elementwise/transpose.h.
ALGORITHMS = ("naive", "shared", "padded", "swizzled")

_TILE = 64


class TransposePlan(HostStruct):
    _fields_ = (
        ("batches", c_int64),
        ("rows", c_int64),
        ("columns", c_int64),
        ("source_row_stride", c_int64),
        ("source_column_stride", c_int64),
        ("target_stride", c_int64),
        ("algorithm", c_int),
        ("item_bytes", c_int),
        ("tile", c_int),
        ("band", c_int),
        ("source_batches", Walk),
        ("target_batches", Walk),
    )


class TileLaunch(NamedTuple):
    plan: TransposePlan

    def __str__(self) -> str:
        return f"{self.plan.tile}x{self.plan.band}"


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


def tile_plans(matrices: Matrices, itemsize: int, aligned: bool) -> Iterator[Plan]:
    """Best first."""
    rows, columns, batches = matrices
    if len(batches) > MAX_DIMS:
        return
    pack_size = PACK_BYTES // itemsize
    lengths = rows.size, columns.size, *(axis.source_stride for axis in (rows, *batches))
    if aligned and columns.source_stride == 1 and not any(n % pack_size for n in lengths):
        for tile in (8 * pack_size, 16 * pack_size):
            for band in (16, 1, 4, 64, 1024):
                launch = _launch(matrices, "swizzled", itemsize, tile, band)
                yield Plan("swizzled", "the rows are whole packs", launch, 0, tile**2 * itemsize)
    for algorithm, reason, shared_bytes in (
        ("padded", "it takes any size and alignment", _TILE * (_TILE * itemsize + 4)),
        ("shared", "it was asked for", _TILE**2 * itemsize),
        ("naive", "it was asked for", 0),
    ):
        yield Plan(
            algorithm, reason, _launch(matrices, algorithm, itemsize, _TILE, 16), 0, shared_bytes
        )


def _launch(matrices: Matrices, algorithm: str, itemsize: int, tile: int, band: int) -> TileLaunch:
    rows, columns, batches = matrices
    plan = TransposePlan(
        math.prod(axis.size for axis in batches),
        rows.size,
        columns.size,
        rows.source_stride,
        columns.source_stride,
        columns.target_stride,
        ALGORITHMS.index(algorithm),
        itemsize,
        tile,
        band,
        walk(merged([Dim(axis.size, axis.source_stride) for axis in batches]), itemsize),
        walk(merged([Dim(axis.size, axis.target_stride) for axis in batches]), itemsize),
    )
    return TileLaunch(plan)
