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
_READ, _WRITTEN, _REREAD = 2.21e-7, 2.78e-7, 6.55e-8
# Shares by which memory slows, for shifted lines and for a ragged output.
_SHIFTED_READ, _RAGGED_WRITE = 0.0172, 0.0732
# A run of memory costs as if it were so many bytes longer.
_RUN_BYTES = 33.1
# Factors of more bytes than this are unlikely to be in L2, and each step then waits longer.
_CACHED_BYTES, _COLD_START, _COLD_STEP = 2_000_000, 0.486, 1.72e-3
_WIDE_STORE = 2.97e-5
_MULTIPROCESSOR_SHARED_BYTES = 228 * 1024
_RESERVED_SHARED_BYTES = 1024

_LAUNCH, _FULL_GRID = 0.962, 0.169
_CLUSTER_WAVE, _CLUSTER_BLOCK = 0.5, 0.044
_SECOND_LAUNCH, _PER_PARTIAL_SUM = 3.28, 1.50e-6
# A small factor lies in few slices of L2: about one for each _SLICE_BYTES of it.
_SECTOR_BYTES, _SLICE_BYTES, _PER_REQUEST = 32, 1024, 6.14e-5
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
        (Cost(0.348, 8.48e-3, 0.135, 0.0578), Cost(0.483, 0.0118, 0.0557, 0.124)),
        (Cost(0.544, 0.0233, 0.149, 0.0327), Cost(0.155, 0.0223, 0.0386, 0.1)),
        (Cost(0.577, 9.51e-3, 0.211, 0.0133), Cost(0.34, 0.0137, 0.136, 0.317)),
        (Cost(0.763, 0.0332, 0.116, 0.221), Cost(0.0647, 9.87e-3, 0.319, 0.159)),
        (Cost(0.816, 0.0566, 0.0124, 0.314), Cost(0.147, 0.0413, 0.372, 0.0951)),
        (Cost(0.971, 0.0211, 0.15, 8.42e-3), Cost(0.166, 0.0529, 0.146, 0.257)),
        (Cost(0.929, 0.0289, 0.185, 0.125), Cost(0.154, 0.25, 0.18, 0.127)),
        (Cost(0.906, 0.0456, 0.276, 0.0513), Cost(0.695, 0.0377, 0.112, 0.319)),
        (Cost(1.38, 0.286, 0.125, 0.115), Cost(0.187, 0.37, 0.179, 0.135)),
        (Cost(1.47, 0.361, 0.183, 0.206), Cost(0.375, 0.167, 0.171, 0.231)),
        (Cost(0.851, 0.143, 0.781, 0.258), Cost(1.54, 0.249, 0.44, 0.515)),
        (Cost(4.85, 0.0965, 0.233, 0), Cost(1.37, 0.253, 0.366, 0)),
    ),
    "fp32": (
        (Cost(0.548, 0.0279, 0.355, 0.0849), Cost(0.377, 0.0483, 0.149, 0.272)),
        (Cost(0.396, 0.0307, 0.386, 0.0535), Cost(0.423, 0.0502, 0.152, 0.133)),
        (Cost(0.817, 0.164, 1.0, 0.185), Cost(0.538, 0.26, 0.495, 0.154)),
        (Cost(1.89, 0.15, 1.3, 0), Cost(0.276, 0.127, 0.838, 0)),
    ),
    "tf32": (
        (Cost(0.434, 0.0235, 0.229, 0.133), Cost(0.319, 0.0178, 0.168, 0.144)),
        (Cost(0.456, 7.50e-3, 0.223, 0.0249), Cost(0.287, 0.0124, 0.0651, 0.139)),
        (Cost(1.11, 0.0896, 0.3, 0.0603), Cost(0.446, 0.142, 0.173, 0.273)),
        (Cost(1.86, 0.309, 0.28, 0), Cost(0.529, 0.156, 0.344, 0)),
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
    time += overlapped(1.69, waves * alone, blocks * shared, memory, rereading, queueing)
    if out_itemsize > itemsize:
        time += _WIDE_STORE * blocks * min(rows, m) * min(columns, n) + 0.0931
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
