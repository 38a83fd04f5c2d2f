"""A model of the kernels' time in microseconds, fitted to random shapes."""

import math
from typing import NamedTuple

from hpc_ops.gemm.problem import Size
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
    # For each tile.
    turnover: float
    store: float
    swapped_store: float
    ragged_store: float
    # For a split sum, and for each tile of its parts.
    split: float
    part: float
    # For each megabyte.
    read: float
    written: float


# fmt: off
_HALF = Costs(
    1.39, 0.013, 0.34, 0.026, 0.112, 0.047, 0.005, 1, 0.228,
    0.128, 2.08, 0.248, 1.06, 1.5, 1.0, 0.448, 0.485,
)
_SPLIT = Costs(
    1.9, 0.12, 1.06, 0.143, 0.385, 0.075, 0.069, 0.661, 0.239,
    0.376, 2.35, 0.398, 0.946, 1.5, 1.0, 0.526, 0.352,
)
_TF32 = Costs(
    1.72, 0.154, 0.241, 0.08, 0.152, 0.085, 0.264, 0.579, 0.185,
    0.28, 1.95, 0.465, 1.09, 1.5, 1.0, 0.391, 0.387,
)
# fmt: on
COSTS = {Method.BF16: _HALF, Method.FP16: _HALF, Method.SPLIT: _SPLIT, Method.TF32: _TF32}


class Model:
    """For a @ b.T. It does once what all tilings have in common."""

    def __init__(self, method: Method, swapped: bool, size: Size, a: Factor, b: Factor) -> None:
        batch, m, n, k = size
        self.costs = costs = COSTS[method]
        self.m, self.n, self.steps = m, n, steps_of(method, k)
        self.a_intake = costs.intake + costs.transposed_a * (not a.k_major)
        self.b_intake = costs.intake + costs.transposed_b * (b.gathered or not b.k_major)
        self.gathered = costs.gathered * a.gathered, costs.gathered * b.gathered
        is_ragged = (m if swapped else n) % 4 != 0
        self.store = costs.store + costs.swapped_store * swapped + costs.ragged_store * is_ragged
        rows = m * (batch if a.strides[0] else 1) + n * (batch if b.strides[0] else 1)
        read = rows * k * method.itemsize
        self.memory = 1e-6 * (costs.read * read + costs.written * 4 * batch * m * n)

    def time(self, tiling: Tiling, patches: int) -> float:
        costs = self.costs
        tile_m, tile_n, cluster_m, cluster_n, _, clusters, _, split_patches, splits, first = tiling
        tall, wide = tile_m / 128, tile_n / 128
        rows, columns = min(tall, self.m / 128), min(wide, self.n / 128)
        step = _overlapped(
            costs.products * tall * wide,
            costs.least_step,
            self.a_intake * tall + self.b_intake * wide,
            self.gathered[0] * rows + self.gathered[1] * columns,
            costs.l2 * clusters / 132 * (rows * cluster_m + columns * cluster_n),
        )
        ending = costs.turnover + self.store * columns
        loop = ceil_div(patches - split_patches, clusters) * (self.steps * step + ending)
        fixed = costs.launch + costs.cluster * (cluster_m != cluster_n)
        if split_patches:
            loop += first * step
            parts = (splits - 1) * wide
            fixed += ending + costs.split + costs.part * parts
        return fixed + _overlapped(loop, self.memory)


def _overlapped(*times: float) -> float:
    """The longest of concurrent times, and a little more where they are close."""
    return math.sqrt(math.hypot(*[time * time for time in times]))
