"""Models of a product's time in microseconds, fitted to every tiling of 60 shapes on an H200.

They rank the tilings, and say where cuBLAS is the faster.
"""

from typing import NamedTuple

from hpc_ops.gemm.tilings import BLOCK, Tiling
from hpc_ops.runtime.layout import ceil_div

_MEMORY_BYTES_PER_US = 4.6e6
_PRODUCTS_PER_US = 4.05e8


class Size(NamedTuple):
    batch: int
    m: int
    n: int
    k: int


def kernel_time(size: Size, tiling: Tiling, patches: int) -> float:
    step, area = _step_time(size, tiling), tiling.tile_m * tiling.tile_n
    waves = ceil_div(patches - tiling.split_patches, tiling.clusters)
    loop = waves * (ceil_div(size.k, BLOCK) * step + 0.86)
    ends = 0.76 + 6.1e-5 * area
    if tiling.cluster_size > 1:
        ends += 0.15 + 2e-5 * area
    if tiling.split_patches:
        loop += tiling.first_steps * step
        ends += 3.3 + 0.23 * tiling.splits + 9e-7 * tiling.partial_sums
    return ends + _overlapped(loop, _memory_time(size))


def cublas_time(size: Size, extra_passes: int) -> float:
    """`extra_passes` over the output do what our epilogue would have fused."""
    batch, m, n, k = size
    product = _overlapped(batch * m * n * k / _PRODUCTS_PER_US, _memory_time(size))
    passes = extra_passes * (2 + 4 * batch * m * n / _MEMORY_BYTES_PER_US)
    return 3.5 + max(1.11 * product, min(k / 700, 6)) + passes


def _memory_time(size: Size) -> float:
    batch, m, n, k = size
    return 2 * batch * (m * k + n * k + m * n) / _MEMORY_BYTES_PER_US


def _step_time(size: Size, tiling: Tiling) -> float:
    tile_m, tile_n, cluster_m, cluster_n = tiling[:4]
    lone_warpgroup = 0.015 if tile_m == BLOCK else 0
    tensor_cores = 1.81e-5 * tile_m * tile_n
    intake = 8.5e-4 * (tile_m + tile_n)
    # The smaller factor is the cheaper to read again.
    lean = 0.77 * (size.m - size.n) / (size.m + size.n)
    l2_rows = tiling.clusters * (tile_m * cluster_m * (1 + lean) + tile_n * cluster_n * (1 - lean))
    # Traffic costs time even below L2's limit: it draws power, which lowers the clock.
    return max(tensor_cores, intake, 7e-6 * l2_rows) + 1.33e-6 * l2_rows + lone_warpgroup


def _overlapped(first: float, second: float) -> float:
    """The longer of two concurrent times, and a little more where they are close."""
    return (first**4 + second**4) ** 0.25
