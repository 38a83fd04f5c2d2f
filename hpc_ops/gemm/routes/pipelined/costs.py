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
_READ, _WRITTEN, _REREAD = 2.22e-7, 2.59e-7, 6.80e-8
# Shares by which memory slows, for shifted lines and for a ragged output.
_SHIFTED_READ, _RAGGED_WRITE = 0.0131, 0.0924
# A run of memory costs as if it were so many bytes longer.
_RUN_BYTES = 34.9
# Factors of more bytes than this are unlikely to be in L2, and each step then waits longer.
_CACHED_BYTES, _COLD_START, _COLD_STEP = 2_000_000, 0.464, 1.43e-3
_WIDE_STORE = 3.53e-5
_MULTIPROCESSOR_SHARED_BYTES = 228 * 1024
_RESERVED_SHARED_BYTES = 1024

_LAUNCH, _FULL_GRID = 1.02, 0.172
_CLUSTER_WAVE, _CLUSTER_BLOCK = 0.469, 0.0439
_SECOND_LAUNCH, _PER_PARTIAL_SUM = 3.38, 1.50e-6
# A small factor lies in few slices of L2: about one for each _SLICE_BYTES of it.
_SECTOR_BYTES, _SLICE_BYTES, _PER_REQUEST = 32, 1024, 6.67e-5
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
        (Cost(0.305, 8.45e-3, 0.129, 0.0623), Cost(0.423, 0.0114, 0.0722, 0.107)),
        (Cost(0.466, 0.0251, 0.154, 0.0301), Cost(0.146, 0.0245, 0.0446, 0.0907)),
        (Cost(0.577, 9.28e-3, 0.161, 0.0112), Cost(0.265, 0.0129, 0.186, 0.29)),
        (Cost(0.722, 0.0321, 0.0788, 0.189), Cost(0.0819, 0.0101, 0.33, 0.196)),
        (Cost(0.737, 0.0599, 8.23e-3, 0.256), Cost(0.143, 0.0483, 0.39, 0.133)),
        (Cost(0.913, 0.0206, 0.148, 7.29e-3), Cost(0.166, 0.0582, 0.151, 0.251)),
        (Cost(0.878, 0.0274, 0.168, 0.105), Cost(0.159, 0.279, 0.174, 0.161)),
        (Cost(0.84, 0.0429, 0.289, 0.0728), Cost(0.692, 0.0371, 0.109, 0.309)),
        (Cost(1.36, 0.277, 0.129, 0.104), Cost(0.265, 0.248, 0.146, 0.171)),
        (Cost(1.46, 0.353, 0.203, 0.132), Cost(0.372, 0.197, 0.151, 0.248)),
        (Cost(0.748, 0.133, 0.804, 0.268), Cost(1.61, 0.225, 0.439, 0.448)),
        (Cost(5.05, 0.0925, 0.216, 0), Cost(1.43, 0.208, 0.363, 0)),
    ),
    "fp32": (
        (Cost(0.453, 0.026, 0.362, 0.0773), Cost(0.428, 0.0439, 0.13, 0.243)),
        (Cost(0.316, 0.0288, 0.389, 0.0498), Cost(0.423, 0.0453, 0.145, 0.14)),
        (Cost(0.723, 0.159, 1.0, 0.18), Cost(0.55, 0.273, 0.481, 0.16)),
        (Cost(2.58, 0.188, 0.949, 0), Cost(0.36, 0.172, 0.945, 0)),
    ),
    "tf32": (
        (Cost(0.366, 0.0251, 0.231, 0.143), Cost(0.309, 0.0187, 0.122, 0.177)),
        (Cost(0.365, 7.58e-3, 0.222, 0.0256), Cost(0.302, 0.0127, 0.0565, 0.142)),
        (Cost(1.03, 0.0871, 0.318, 0.0659), Cost(0.359, 0.145, 0.158, 0.354)),
        (Cost(1.47, 0.397, 0.206, 0), Cost(0.634, 0.193, 0.342, 0)),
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
    time += overlapped(1.68, waves * alone, blocks * shared, memory, rereading, queueing)
    if out_itemsize > itemsize:
        time += _WIDE_STORE * blocks * min(rows, m) * min(columns, n) + 0.104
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
