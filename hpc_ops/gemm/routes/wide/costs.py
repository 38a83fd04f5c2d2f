from hpc_ops.gemm.routes.wide.tilings import Method, steps_of
from hpc_ops.runtime.layout import ceil_div


def kernel_time(method, size, tiling, patches):
    area = tiling.tile_m * tiling.tile_n
    step = max(1.8e-5 * area * (3 if method == Method.SPLIT else 1), 0.3 if method == Method.SPLIT else 0, 1.3e-3 * (tiling.tile_m + tiling.tile_n))
    waves = ceil_div(patches - tiling.split_patches, tiling.clusters)
    time = 2 + waves * (steps_of(method, size.k) * step + 0.5 + 8e-5 * area) + 0.3 * tiling.cluster_size
    if tiling.split_patches:
        time += tiling.first_steps * step + 3 + 1.5e-6 * tiling.partial_sums
    return time
