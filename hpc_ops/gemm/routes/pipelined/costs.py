"""A model of the kernel's time in microseconds, fitted to random shapes on an H100."""

import math
from typing import NamedTuple

from hpc_ops.gemm.operands import Operand
from hpc_ops.gemm.problem import Problem, Size
from hpc_ops.gemm.routes.concurrency import overlapped
from hpc_ops.gemm.routes.pipelined.splits import Split, count_tiles
from hpc_ops.gemm.routes.pipelined.tiles import QUAD, Tile
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import ceil_div

# For each byte: read from memory, written to it, and read from L2 by a block.
_READ, _WRITTEN, _REREAD = 3.45e-7, 3.45e-7, 1.2e-7
# Shares by which memory slows, for shifted lines and for a ragged output.
_SHIFTED_READ, _RAGGED_WRITE = 0.1, 0.1
# A run of memory costs as if it were so many bytes longer.
_RUN_BYTES = 3.0
# Factors of more bytes than this are unlikely to be in L2, and each step then waits longer.
_CACHED_BYTES, _COLD_START, _COLD_STEP = 2_000_000, 0.2, 0.02
_WIDE_STORE = 4e-5
_MULTIPROCESSOR_SHARED_BYTES = 228 * 1024
_RESERVED_SHARED_BYTES = 1024

_LAUNCH, _FULL_GRID = 0.21, 0.52
_CLUSTER_WAVE, _CLUSTER_BLOCK = 0.44, 0.032
_SECOND_LAUNCH, _PER_PARTIAL_SUM = 3.08, 1.84e-06
# A small factor lies in few slices of L2: about one for each _SLICE_BYTES of it.
_SECTOR_BYTES, _SLICE_BYTES, _PER_REQUEST = 32, 1024, 1.35e-4
# An estimate: the fit had only plain products.
_FUSED_PER_SUM = 1e-4


class Cost(NamedTuple):
    """Of one block."""

    fixed: float
    ragged: float  # More, if the output's rows are not whole quads.
    step: float
    shift: float  # More for each step, if both factors are shifted.


# For each kind of factor and each tile: a block's time alone on a multiprocessor, and its share of
# the time of a full one.
_COSTS = {
    "half": (
        (Cost(1.235, 0.009, 0.144, 0.1), Cost(0.462, 0.02, 0.139, 0.082)),
        (Cost(1.174, 0.065, 0.186, 0.037), Cost(0.171, 0.043, 0.087, 0.096)),
        (Cost(1.23, 0.018, 0.281, 0.144), Cost(0.617, 0.061, 0.244, 0.206)),
        (Cost(1.247, 0.04, 0.279, 0.222), Cost(0.563, 0.011, 0.311, 0.282)),
        (Cost(1.253, 0.041, 0.29, 0.173), Cost(0.659, 0.026, 0.338, 0.269)),
        (Cost(1.516, 0.043, 0.252, 0.105), Cost(0.421, 0.135, 0.196, 0.194)),
        (Cost(1.56, 0.032, 0.272, 0.099), Cost(0.365, 0.141, 0.203, 0.242)),
        (Cost(1.675, 0.071, 0.337, 0.132), Cost(0.993, 0.069, 0.273, 0.267)),
        (Cost(2.167, 0.132, 0.122, 0.166), Cost(0.29, 0.582, 0.258, 0.058)),
        (Cost(1.984, 0.213, 0.298, 0.231), Cost(0.561, 0.308, 0.271, 0.287)),
        (Cost(2.011, 0.493, 0.884, 0.414), Cost(1.394, 0.429, 0.674, 0.477)),
        (Cost(4.064, 0.106, 0.54, 0), Cost(1.488, 1.097, 0.542, 0)),
    ),
    "fp32": (
        (Cost(1.268, 0.059, 0.391, 0.108), Cost(0.581, 0.252, 0.258, 0.195)),
        (Cost(1.259, 0.051, 0.36, 0.092), Cost(0.423, 0.11, 0.278, 0.086)),
        (Cost(2.216, 0.416, 0.779, 0.265), Cost(0.511, 0.328, 0.73, 0.149)),
        (Cost(2.935, 0.14, 1.115, 0), Cost(0.93, 0.113, 1.11, 0)),
    ),
    "tf32": (
        (Cost(1.247, 0.015, 0.306, 0.086), Cost(0.48, 0.014, 0.111, 0.329)),
        (Cost(1.272, 0.009, 0.228, 0.1), Cost(0.453, 0.013, 0.12, 0.149)),
        (Cost(2.314, 0.296, 0.316, 0.246), Cost(0.647, 0.5, 0.27, 0.244)),
        (Cost(2.883, 0.159, 0.429, 0), Cost(0.924, 0.107, 0.405, 0)),
    ),
}


class Factor(NamedTuple):
    operand: Operand
    # Whether some line starts between two 16-byte boundaries.
    is_shifted: bool


class Workload(NamedTuple):
    size: Size
    kind: str
    itemsize: int
    x: Factor
    weight: Factor
    out_itemsize: int
    has_residual: bool
    is_plain: bool

    @staticmethod
    def of(problem: Problem, x: Factor, weight: Factor) -> "Workload":
        itemsize = problem.dtype.itemsize
        return Workload(
            problem.size,
            "half" if itemsize == 2 else "tf32" if problem.tf32 else "fp32",
            itemsize,
            x,
            weight,
            problem.out_dtype.itemsize,
            problem.residual is not None,
            not (problem.activated or problem.residual),
        )


def kernel_time(card: Card, work: Workload, tile: Tile, split: Split, shared_bytes: int) -> float:
    size, kind, itemsize, x, weight, out_itemsize, _, is_plain = work
    batch, m, n, k = size
    index, cluster, parts, depth = split
    rows, columns = tile.rows, tile.columns
    steps, is_ragged = depth // tile.depth, size.n % QUAD != 0
    shifted = (x.is_shifted * rows + weight.is_shifted * columns) / (rows + columns)
    alone, shared = (
        fixed + is_ragged * ragged + steps * (step + shifted * shift)
        for fixed, ragged, step, shift in _COSTS[kind][index]
    )
    coldness = min(batch * (m + n) * k * itemsize / (2 * _CACHED_BYTES), 1)
    alone += coldness * (_COLD_START + _COLD_STEP * steps)
    # Clusters leave some multiprocessors out.
    load = count_tiles(size, tile) * parts / card.clusters(cluster)
    blocks = math.ceil(load)
    room = _MULTIPROCESSOR_SHARED_BYTES // (shared_bytes + _RESERVED_SHARED_BYTES)
    waves = ceil_div(blocks, min(tile.blocks, room))
    queueing = max(
        _queue_time(work, x, size.m, rows, tile.depth) * ceil_div(size.n, columns),
        _queue_time(work, weight, size.n, columns, tile.depth) * ceil_div(size.m, rows),
    )
    time = _LAUNCH + _FULL_GRID * min(load, 1)
    memory = _memory_time(work, tile)
    rereading = _REREAD * batch * k * itemsize * (m * ceil_div(n, columns) + n * ceil_div(m, rows))
    time += overlapped(3.0, waves * alone, blocks * shared, memory, rereading, queueing)
    if out_itemsize > itemsize:
        time += _WIDE_STORE * blocks * min(rows, m) * min(columns, n) + 0.2
    if not is_plain:
        time += blocks * rows * columns * _FUSED_PER_SUM
    if cluster > 1:
        time += _CLUSTER_WAVE * min(load, 8) + _CLUSTER_BLOCK * cluster
    if parts > 1:
        time += _SECOND_LAUNCH + _PER_PARTIAL_SUM * split.partial_sums(size)
    return time


def _memory_time(work: Workload, tile: Tile) -> float:
    batch, m, n, k = work.size
    read = 0.0
    for factor, rows, tile_rows in ((work.x, m, tile.rows), (work.weight, n, tile.columns)):
        run = work.itemsize * (tile.depth if factor.operand.layout.row_major else tile_rows)
        read += rows * k * (1 + _RUN_BYTES / run) * (1 + _SHIFTED_READ * factor.is_shifted)
    written = m * n * (1 + work.has_residual + _RAGGED_WRITE * (n % QUAD > 0))
    return batch * (_READ * work.itemsize * read + _WRITTEN * work.out_itemsize * written)


def _queue_time(work: Workload, factor: Factor, rows: int, tile_rows: int, depth: int) -> float:
    """What one reading of a factor takes of the slices that hold it. Lines are read one by one."""
    k, itemsize = work.size.k, work.itemsize
    k_major = factor.operand.layout.row_major
    lines, length, piece = (rows, k, depth) if k_major else (k, rows, tile_rows)
    sectors = ceil_div(min(length, piece) * itemsize, _SECTOR_BYTES) + factor.is_shifted
    slices = max(1, rows * k * itemsize / _SLICE_BYTES)
    return _PER_REQUEST * lines * ceil_div(length, piece) * sectors / slices
