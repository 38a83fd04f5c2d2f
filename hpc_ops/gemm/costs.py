"""Models of a product's time in microseconds, fitted to measurements on an H200.

They rank the tilings and say when cuBLAS is the faster; they are not predictions for users.
"""

from hpc_ops.gemm.tilings import BLOCK, Tiling
from hpc_ops.runtime.layout import ceil_div

_MEMORY_BYTES_PER_US = 3.5e6
_PRODUCTS_PER_US = 4.05e8


def kernel_time(tiling: Tiling, patches: int, k_blocks: int, memory_time: float) -> float:
    step = _step_time(tiling)
    waves = ceil_div(patches - tiling.split_patches, tiling.clusters)
    loop = waves * (k_blocks * step + 0.6)
    ends = 1.4 + 2.2e-5 * tiling.tile_m * tiling.tile_n + (0.35 if tiling.cluster_size > 1 else 0)
    if tiling.split_patches:
        loop += tiling.first_steps * step
        ends += 3.3 + 0.15 * tiling.splits + 1e-6 * tiling.partial_sums
    return ends + _overlapped(loop, memory_time)


def cublas_time(batch: int, m: int, n: int, k: int, extra_passes: int) -> float:
    """`extra_passes` over the output do what our epilogue would have fused."""
    product = _overlapped(batch * m * n * k / _PRODUCTS_PER_US, memory_time(batch, m, n, k))
    passes = extra_passes * (2 + 4 * batch * m * n / _MEMORY_BYTES_PER_US)
    return 3.6 + 1.09 * product + passes


def memory_time(batch: int, m: int, n: int, k: int) -> float:
    return 2 * batch * (m * k + n * k + m * n) / _MEMORY_BYTES_PER_US


def _step_time(tiling: Tiling) -> float:
    tile_m, tile_n, cluster_m, cluster_n = tiling[:4]
    tensor_cores = 1.96e-5 * tile_m * tile_n
    shared_memory = 8e-4 * tile_m / BLOCK * (BLOCK + tile_n)
    l2_rows = tiling.clusters * (tile_m * cluster_m + tile_n * cluster_n)
    # Traffic costs time even below L2's limit: it draws power, which lowers the clock.
    return max(tensor_cores, shared_memory, 7e-6 * l2_rows) + 7.4e-7 * l2_rows


def _overlapped(first: float, second: float) -> float:
    """The longer of two concurrent times, and a little more where they are close."""
    return (first**4 + second**4) ** 0.25
