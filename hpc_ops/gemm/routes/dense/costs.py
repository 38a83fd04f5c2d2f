"""Models of a product's time in microseconds, fitted to 59 shapes on an H100 and an H200.

They rank the tilings, and say where cuBLAS is the faster.
"""

from hpc_ops.gemm.problem import Size
from hpc_ops.gemm.routes.dense.tilings import BLOCK, Tiling
from hpc_ops.runtime.layout import ceil_div

_MEMORY_BYTES_PER_US = 3.5e6
_PRODUCTS_PER_US = 4.05e8


def kernel_time(size: Size, tiling: Tiling, patches: int) -> float:
    step, area = _step_time(size, tiling), tiling.tile_m * tiling.tile_n
    waves = ceil_div(patches - tiling.split_patches, tiling.clusters)
    loop = waves * (ceil_div(size.k, BLOCK) * step + 0.86)
    ends = 0.84 + 4.36e-5 * area
    if tiling.cluster_size > 1:
        ends += 0.133 + 2.34e-5 * area
    if tiling.split_patches:
        loop += tiling.first_steps * step
        ends += 3.57 + 0.19 * tiling.splits + 1.07e-6 * tiling.partial_sums
    return ends + _overlapped(loop, _memory_time(size))


def cublas_time(size: Size, extra_passes: int) -> float:
    """`extra_passes` over the output do what our epilogue would have fused."""
    batch, m, n, k = size
    product = _overlapped(batch * m * n * k / _PRODUCTS_PER_US, _memory_time(size))
    passes = extra_passes * (2 + 4 * batch * m * n / _MEMORY_BYTES_PER_US)
    return 3.5 + max(1.01 * product + 2.6e-7 * batch * m * n, min(k / 500, 7.5)) + passes


def _memory_time(size: Size) -> float:
    batch, m, n, k = size
    return 2 * batch * (m * k + n * k + m * n) / _MEMORY_BYTES_PER_US


def _step_time(size: Size, tiling: Tiling) -> float:
    tile_m, tile_n, cluster_m, cluster_n = tiling[:4]
    lone_warpgroup = 0.001 if tile_m == BLOCK else 0
    tensor_cores = 1.77e-5 * tile_m * tile_n
    intake = 9.08e-4 * (tile_m + tile_n)
    # The smaller factor is the cheaper to read again, which the widest tile is too slow to notice.
    lean = 0.667 * (size.m - size.n) / (size.m + size.n) if tile_n < 256 else 0
    l2_rows = tiling.clusters * (tile_m * cluster_m * (1 + lean) + tile_n * cluster_n * (1 - lean))
    # Traffic costs time even below L2's limit: it draws power, which lowers the clock.
    return max(tensor_cores, intake, 7.36e-6 * l2_rows) + 1.73e-6 * l2_rows + lone_warpgroup


def _overlapped(first: float, second: float) -> float:
    """The longer of two concurrent times, and a little more where they are close."""
    return (first**4 + second**4) ** 0.25
