"""A model of the kernel's time in microseconds, fitted to random shapes on an H100."""

import math
from typing import NamedTuple

from hpc_ops.gemm.problem import Problem, Size
from hpc_ops.gemm.routes.pipelined.splits import Split, count_tiles
from hpc_ops.gemm.routes.pipelined.tiles import QUAD, Tile
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import ceil_div

_MEMORY_BYTES_PER_US = 2.9e6
_MULTIPROCESSOR_SHARED_BYTES = 228 * 1024
_RESERVED_SHARED_BYTES = 1024

_LAUNCH, _FULL_GRID = 0.26, 0.62
_CLUSTER_WAVE, _CLUSTER_BLOCK = 0.41, 0.032
_SECOND_LAUNCH, _PER_PARTIAL_SUM = 3.01, 1.70e-06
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
        (Cost(1.183, 0.011, 0.136, 0.104), Cost(0.46, 0.009, 0.143, 0.089)),
        (Cost(1.116, 0.055, 0.187, 0.042), Cost(0.246, 0.154, 0.083, 0.092)),
        (Cost(1.157, 0.044, 0.286, 0.124), Cost(0.645, 0.029, 0.235, 0.232)),
        (Cost(1.136, 0.059, 0.3, 0.199), Cost(0.63, 0.015, 0.283, 0.305)),
        (Cost(1.196, 0.024, 0.299, 0.151), Cost(0.644, 0.09, 0.317, 0.305)),
        (Cost(1.446, 0.054, 0.246, 0.107), Cost(0.452, 0.203, 0.198, 0.195)),
        (Cost(1.446, 0.054, 0.246, 0.107), Cost(0.452, 0.203, 0.198, 0.195)),
        (Cost(1.645, 0.103, 0.32, 0.127), Cost(0.966, 0.198, 0.274, 0.264)),
        (Cost(1.923, 0.344, 0.287, 0.211), Cost(0.705, 0.374, 0.267, 0.3)),
        (Cost(4.137, 0.096, 0.486, 0), Cost(1.317, 1.382, 0.598, 0)),
    ),
    "fp32": (
        (Cost(1.191, 0.124, 0.393, 0.07), Cost(0.586, 0.037, 0.256, 0.262)),
        (Cost(1.193, 0.072, 0.36, 0.08), Cost(0.488, 0.052, 0.274, 0.098)),
        (Cost(2.168, 0.357, 0.781, 0.247), Cost(0.509, 0.556, 0.73, 0.135)),
        (Cost(2.874, 0.1, 1.08, 0), Cost(1.025, 0.1, 1.059, 0)),
    ),
    "tf32": (
        (Cost(1.203, 0.024, 0.303, 0.11), Cost(0.321, 0.018, 0.203, 0.273)),
        (Cost(1.149, 0.016, 0.283, 0.065), Cost(0.504, 0.017, 0.113, 0.172)),
        (Cost(1.9, 0.08, 0.726, 0.221), Cost(0.551, 0.42, 0.251, 0.316)),
        (Cost(2.248, 0.448, 0.938, 0), Cost(0.327, 0.239, 0.422, 0)),
    ),
}


class Workload(NamedTuple):
    size: Size
    kind: str
    x_is_shifted: bool
    weight_is_shifted: bool
    memory_time: float
    is_plain: bool

    @staticmethod
    def of(problem: Problem, x_is_shifted: bool, weight_is_shifted: bool) -> "Workload":
        batch, m, n, k = problem.size
        itemsize, out_itemsize = problem.dtype.itemsize, problem.out_dtype.itemsize
        outputs = 2 if problem.residual else 1
        moved = batch * (itemsize * (m + n) * k + outputs * out_itemsize * m * n)
        return Workload(
            problem.size,
            "half" if itemsize == 2 else "tf32" if problem.tf32 else "fp32",
            x_is_shifted,
            weight_is_shifted,
            moved / _MEMORY_BYTES_PER_US,
            not (problem.activated or problem.residual) and itemsize == out_itemsize,
        )


def kernel_time(card: Card, work: Workload, tile: Tile, split: Split, shared_bytes: int) -> float:
    size, kind, x_is_shifted, weight_is_shifted, memory_time, is_plain = work
    index, cluster, parts, depth = split
    rows, columns = tile.rows, tile.columns
    steps, is_ragged = depth // tile.depth, size.n % QUAD != 0
    shifted = (x_is_shifted * rows + weight_is_shifted * columns) / (rows + columns)
    alone, shared = (
        fixed + is_ragged * ragged + steps * (step + shifted * shift)
        for fixed, ragged, step, shift in _COSTS[kind][index]
    )
    load = count_tiles(size, tile) * cluster * parts / card.multiprocessors
    blocks = math.ceil(load)
    room = _MULTIPROCESSOR_SHARED_BYTES // (shared_bytes + _RESERVED_SHARED_BYTES)
    waves = ceil_div(blocks, min(tile.blocks, room))
    time = _LAUNCH + _FULL_GRID * min(load, 1)
    time += ((waves * alone) ** 3 + (blocks * shared) ** 3 + memory_time**3) ** (1 / 3)
    if not is_plain:
        time += blocks * rows * columns * _FUSED_PER_SUM
    if cluster > 1:
        time += _CLUSTER_WAVE * min(load, 8) + _CLUSTER_BLOCK * cluster
    if parts > 1:
        time += _SECOND_LAUNCH + _PER_PARTIAL_SUM * split.partial_sums(size)
    return time
