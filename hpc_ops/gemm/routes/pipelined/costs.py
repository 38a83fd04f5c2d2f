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
_READ, _WRITTEN, _REREAD = 1.96e-7, 2.29e-7, 7.83e-8
# Shares by which memory slows, for shifted lines and for a ragged output.
_SHIFTED_READ, _RAGGED_WRITE = 0.0419, 0.0768
# A run of memory costs as if it were so many bytes longer.
_RUN_BYTES = 45.2
# Factors of more bytes than this are unlikely to be in L2, and each step then waits longer.
_CACHED_BYTES, _COLD_START, _COLD_STEP = 2_000_000, 0.488, 6.18e-3
_WIDE_STORE = 4.17e-5
_MULTIPROCESSOR_SHARED_BYTES = 228 * 1024
_RESERVED_SHARED_BYTES = 1024

_LAUNCH, _FULL_GRID = 0.736, 0.211
_CLUSTER_WAVE, _CLUSTER_BLOCK = 0.486, 0.0449
_SECOND_LAUNCH, _PER_PARTIAL_SUM = 3.46, 1.64e-6
# A small factor lies in few slices of L2: about one for each _SLICE_BYTES of it.
_SECTOR_BYTES, _SLICE_BYTES, _PER_REQUEST = 32, 1024, 7.28e-5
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
        (Cost(0.647, 9.39e-3, 0.124, 0.0471), Cost(0.476, 0.0186, 0.0759, 0.131)),
        (Cost(0.764, 0.0337, 0.156, 0.0344), Cost(0.174, 0.0321, 0.043, 0.105)),
        (Cost(0.784, 0.0135, 0.219, 0.0322), Cost(0.411, 0.0281, 0.154, 0.285)),
        (Cost(0.93, 0.0398, 0.14, 0.175), Cost(0.2, 0.0109, 0.317, 0.2)),
        (Cost(0.997, 0.0564, 0.0547, 0.294), Cost(0.235, 0.0349, 0.372, 0.132)),
        (Cost(1.19, 0.0295, 0.146, 0.02), Cost(0.212, 0.0795, 0.152, 0.251)),
        (Cost(1.13, 0.0341, 0.204, 0.125), Cost(0.226, 0.254, 0.159, 0.145)),
        (Cost(1.02, 0.0538, 0.3, 0.0613), Cost(0.805, 0.0476, 0.109, 0.314)),
        (Cost(1.66, 0.194, 0.099, 0.178), Cost(0.241, 0.376, 0.206, 0.108)),
        (Cost(1.78, 0.269, 0.159, 0.201), Cost(0.439, 0.195, 0.174, 0.233)),
        (Cost(1.06, 0.197, 0.815, 0.265), Cost(1.67, 0.256, 0.45, 0.488)),
        (Cost(4.17, 0.104, 0.354, 0), Cost(1.6, 0.445, 0.339, 0)),
    ),
    "fp32": (
        (Cost(0.852, 0.0409, 0.345, 0.0977), Cost(0.349, 0.102, 0.169, 0.248)),
        (Cost(0.747, 0.0432, 0.362, 0.0744), Cost(0.385, 0.0885, 0.173, 0.12)),
        (Cost(1.39, 0.251, 0.882, 0.201), Cost(0.438, 0.295, 0.555, 0.142)),
        (Cost(2.2, 0.14, 1.07, 0), Cost(0.403, 0.114, 0.994, 0)),
    ),
    "tf32": (
        (Cost(0.716, 0.0177, 0.236, 0.119), Cost(0.325, 0.0151, 0.158, 0.19)),
        (Cost(0.721, 8.25e-3, 0.207, 0.0467), Cost(0.343, 0.0125, 0.0739, 0.116)),
        (Cost(1.42, 0.159, 0.29, 0.113), Cost(0.505, 0.226, 0.164, 0.284)),
        (Cost(2.16, 0.222, 0.256, 0), Cost(0.692, 0.126, 0.362, 0)),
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
    time += overlapped(1.74, waves * alone, blocks * shared, memory, rereading, queueing)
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
