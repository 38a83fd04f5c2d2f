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
_READ, _WRITTEN, _REREAD = 2.34e-7, 2.08e-7, 8.51e-8
# Shares by which memory slows, for shifted lines and for a ragged output.
_SHIFTED_READ, _RAGGED_WRITE = 0.0464, 0.0777
# A run of memory costs as if it were so many bytes longer.
_RUN_BYTES = 26.7
# Factors of more bytes than this are unlikely to be in L2, and each step then waits longer.
_CACHED_BYTES, _COLD_START, _COLD_STEP = 2_000_000, 0.447, 9.36e-3
_WIDE_STORE = 4.77e-5
_MULTIPROCESSOR_SHARED_BYTES = 228 * 1024
_RESERVED_SHARED_BYTES = 1024

_LAUNCH, _FULL_GRID = 0.607, 0.229
_CLUSTER_WAVE, _CLUSTER_BLOCK = 0.488, 0.0436
_SECOND_LAUNCH, _PER_PARTIAL_SUM = 3.52, 1.58e-6
# A small factor lies in few slices of L2: about one for each _SLICE_BYTES of it.
_SECTOR_BYTES, _SLICE_BYTES, _PER_REQUEST = 32, 1024, 7.88e-5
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
        (Cost(0.864, 9.22e-3, 0.103, 0.0615), Cost(0.442, 0.0192, 0.111, 0.126)),
        (Cost(0.913, 0.0403, 0.157, 0.0371), Cost(0.184, 0.0342, 0.0573, 0.1)),
        (Cost(0.959, 0.0147, 0.215, 0.0439), Cost(0.417, 0.0347, 0.185, 0.288)),
        (Cost(1.05, 0.0394, 0.17, 0.171), Cost(0.289, 0.0109, 0.296, 0.226)),
        (Cost(1.12, 0.0517, 0.0942, 0.275), Cost(0.314, 0.031, 0.359, 0.156)),
        (Cost(1.33, 0.0333, 0.161, 0.0308), Cost(0.236, 0.0877, 0.175, 0.237)),
        (Cost(1.28, 0.0347, 0.218, 0.122), Cost(0.265, 0.25, 0.167, 0.148)),
        (Cost(1.18, 0.0595, 0.302, 0.0776), Cost(0.856, 0.0538, 0.136, 0.299)),
        (Cost(1.85, 0.169, 0.101, 0.181), Cost(0.265, 0.403, 0.231, 0.0981)),
        (Cost(1.94, 0.24, 0.195, 0.196), Cost(0.47, 0.2, 0.194, 0.24)),
        (Cost(1.31, 0.244, 0.818, 0.304), Cost(1.71, 0.278, 0.469, 0.494)),
        (Cost(4.09, 0.104, 0.411, 0), Cost(1.65, 0.556, 0.34, 0)),
    ),
    "fp32": (
        (Cost(1.0, 0.0454, 0.36, 0.0995), Cost(0.395, 0.129, 0.158, 0.279)),
        (Cost(0.919, 0.0459, 0.363, 0.0831), Cost(0.401, 0.0978, 0.189, 0.114)),
        (Cost(1.7, 0.32, 0.857, 0.226), Cost(0.42, 0.31, 0.585, 0.139)),
        (Cost(2.37, 0.14, 1.07, 0), Cost(0.518, 0.114, 1.03, 0)),
    ),
    "tf32": (
        (Cost(0.859, 0.0166, 0.262, 0.104), Cost(0.373, 0.0146, 0.146, 0.22)),
        (Cost(0.893, 8.49e-3, 0.202, 0.0577), Cost(0.362, 0.0127, 0.0828, 0.118)),
        (Cost(1.62, 0.191, 0.275, 0.141), Cost(0.557, 0.273, 0.182, 0.267)),
        (Cost(2.35, 0.195, 0.307, 0), Cost(0.792, 0.117, 0.359, 0)),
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
    time += overlapped(1.85, waves * alone, blocks * shared, memory, rereading, queueing)
    if out_itemsize > itemsize:
        time += _WIDE_STORE * blocks * min(rows, m) * min(columns, n) + 0.113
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
