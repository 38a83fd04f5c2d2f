"""A model of the kernels' time in microseconds, fitted to random shapes on an H100."""

from typing import NamedTuple

from hpc_ops.gemm.operands import CACHE_LINE_BYTES
from hpc_ops.gemm.problem import Problem, Size
from hpc_ops.gemm.routes.concurrency import overlapped
from hpc_ops.gemm.routes.dense.tilings import Tiling
from hpc_ops.gemm.routes.wide.factors import Factor
from hpc_ops.gemm.routes.wide.tilings import Method, steps_of
from hpc_ops.runtime.layout import ceil_div


class Costs(NamedTuple):
    """Rows and columns count in 128s, and so tiles in 128 x 128."""

    launch: float
    cluster: float
    # A step takes about the longest of its products, its intake, and its share of L2's traffic.
    products: float
    least_step: float
    intake: float
    transposed_a: float
    transposed_b: float
    gathered: float
    l2: float
    # The extra traffic of lines that straddle cache lines.
    straddling: float
    # For each tile.
    turnover: float
    store: float
    swapped_store: float
    ragged_store: float
    # If the output ends inside a tile.
    edge: float
    # For a split sum, and for each of its later parts.
    split: float
    part: float
    # For each megabyte.
    read: float
    written: float


# fmt: off
_HALF = Costs(
    2.16, 0.0112, 0.181, 0.0226, 0.0809, 0.0354, 0.0306, 1, 0.159, 0.474,
    4.76e-3, 1.01, 0.46, 0.582, 0.0268, 0.228, 0.578, 0.44, 0.355,
)
_SPLIT = Costs(
    2.81, 0.281, 0.921, 0.312, 0.13, 0.0622, 0.0844, 0.599, 0.08, 0.296,
    0.36, 0.764, 0.603, 0.368, 0.457, 1.16, 0.627, 0.39, 0.302,
)
_TF32 = Costs(
    2.25, 0.0652, 0.25, 0.236, 0.0142, 0.0535, 0.421, 0.487, 0.0337, 0.173,
    0.218, 1.08, 0.339, 0.639, 0.0585, 0.906, 0.835, 0.365, 0.31,
)
# fmt: on
COSTS = {Method.BF16: _HALF, Method.FP16: _HALF, Method.SPLIT: _SPLIT, Method.TF32: _TF32}


def epilogue_time(problem: Problem) -> float:
    """What a residual and an activation add to the store of a tile."""
    return 2.3 * (problem.residual is not None) + 5.5 * problem.activated


class Model:
    """For a @ b.T. It does once what all tilings have in common."""

    def __init__(
        self, method: Method, swapped: bool, size: Size, a: Factor, b: Factor, epilogue: float
    ) -> None:
        batch, m, n, k = size
        self.costs = costs = COSTS[method]
        self.m, self.n, self.steps = m, n, steps_of(method, k)
        self.a_intake = costs.intake + costs.transposed_a * (not a.k_major)
        self.b_intake = costs.intake + costs.transposed_b * (b.gathered or not b.k_major)
        self.gathered = costs.gathered * a.gathered, costs.gathered * b.gathered
        self.swapped = swapped
        self.traffic = [1 + costs.straddling * _straddles(factor, method) for factor in (a, b)]
        line = m if swapped else n
        is_ragged = line % 4 != 0
        self.store = costs.store + costs.swapped_store * swapped + costs.ragged_store * is_ragged
        self.store += epilogue
        rows = m * (batch if a.strides[0] else 1) + n * (batch if b.strides[0] else 1)
        read = rows * k * method.itemsize * (1 + 0.0503 * (a.gathered or b.gathered))
        written = (
            4
            * batch
            * m
            * n
            * (1 + 0.0465 * is_ragged + 0.717 * (line % 8 > 0) * (not swapped) + 0.0218 * swapped)
        )
        self.memory = 9.27e-7 * (costs.read * read + costs.written * written)

    def time(self, tiling: Tiling, patches: int) -> float:
        costs = self.costs
        tile_m, tile_n, cluster_m, cluster_n, _, clusters, _, split_patches, splits, first = tiling
        tall, wide = tile_m / 128, tile_n / 128
        rows, columns = min(tall, self.m / 128), min(wide, self.n / 128)
        a_traffic, b_traffic = rows * self.traffic[0], columns * self.traffic[1]
        step = overlapped(
            1.63,
            costs.products * tall * wide,
            costs.least_step,
            self.a_intake * tall + self.b_intake * wide,
            6.46e-3 * (a_traffic + b_traffic),
            self.gathered[0] * rows + self.gathered[1] * columns,
            costs.l2 * clusters / 132 * (a_traffic * cluster_m + b_traffic * cluster_n),
        )
        ending = costs.turnover + self.store * columns * (0.274 + 1.62 * rows)
        loop = ceil_div(patches - split_patches, clusters) * (self.steps * step + ending)
        fixed = costs.launch + costs.cluster * (cluster_m != cluster_n)
        fixed += costs.edge * wide * (not self.swapped and self.n % tile_n > 0)
        if split_patches:
            loop += first * step
            parts = (splits - 1) * wide
            fixed += ending + costs.split + costs.part * parts
        return fixed + overlapped(3.97, loop, self.memory)


def _straddles(factor: Factor, method: Method) -> bool:
    return max(factor.strides[1:]) * method.itemsize % CACHE_LINE_BYTES > 0
