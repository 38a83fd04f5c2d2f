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
    2.16, 0.016, 0.176, 0.0211, 0.0712, 0.0489, 0.0329, 1, 0.156, 0.472,
    4.16e-3, 1.02, 0.334, 0.723, 0.0304, 0.308, 0.488, 0.445, 0.34,
)
_SPLIT = Costs(
    2.83, 0.312, 0.87, 0.278, 0.163, 0.0554, 0.0706, 0.592, 0.0748, 0.248,
    0.295, 0.815, 0.649, 0.414, 0.356, 1.05, 0.648, 0.395, 0.291,
)
_TF32 = Costs(
    2.34, 0.0893, 0.253, 0.227, 0.0211, 0.0694, 0.393, 0.405, 0.0246, 0.175,
    0.152, 1.02, 0.215, 0.87, 0.0767, 1.32, 0.721, 0.368, 0.291,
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
        read = rows * k * method.itemsize * (1 + 0.0495 * (a.gathered or b.gathered))
        written = (
            4
            * batch
            * m
            * n
            * (1 + 0.0508 * is_ragged + 0.686 * (line % 8 > 0) * (not swapped) + 0.0209 * swapped)
        )
        self.memory = 8.81e-7 * (costs.read * read + costs.written * written)

    def time(self, tiling: Tiling, patches: int) -> float:
        costs = self.costs
        tile_m, tile_n, cluster_m, cluster_n, _, clusters, _, split_patches, splits, first = tiling
        tall, wide = tile_m / 128, tile_n / 128
        rows, columns = min(tall, self.m / 128), min(wide, self.n / 128)
        a_traffic, b_traffic = rows * self.traffic[0], columns * self.traffic[1]
        step = overlapped(
            1.55,
            costs.products * tall * wide,
            costs.least_step,
            self.a_intake * tall + self.b_intake * wide,
            7.42e-3 * (a_traffic + b_traffic),
            self.gathered[0] * rows + self.gathered[1] * columns,
            costs.l2 * clusters / 132 * (a_traffic * cluster_m + b_traffic * cluster_n),
        )
        ending = costs.turnover + self.store * columns * (0.229 + 1.53 * rows)
        loop = ceil_div(patches - split_patches, clusters) * (self.steps * step + ending)
        fixed = costs.launch + costs.cluster * (cluster_m != cluster_n)
        fixed += costs.edge * wide * (not self.swapped and self.n % tile_n > 0)
        if split_patches:
            loop += first * step
            parts = (splits - 1) * wide
            fixed += ending + costs.split + costs.part * parts
        return fixed + overlapped(3.01, loop, self.memory)


def _straddles(factor: Factor, method: Method) -> bool:
    return max(factor.strides[1:]) * method.itemsize % CACHE_LINE_BYTES > 0
