"""The ways to cut a gated product into tiles. A tile of the output takes twice its width of B."""

from collections.abc import Iterator

from hpc_ops.gemm.problem import Size
from hpc_ops.gemm.routes.dense.costs import kernel_time
from hpc_ops.gemm.routes.dense.tilings import BLOCK, Tiling
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import ceil_div

TILES = ((128, 128), (128, 64), (64, 64))
_CLUSTERS = ((1, 1), (2, 1), (1, 2))
_MAX_STAGES = 12
# The rows that are walked together, so that a wave of tiles is about square and shares L2.
_BAND_ROWS = 2048


def block_bytes(tile_m: int, tile_n: int, stages: int) -> int:
    """As `GatedJob` in csrc/gemm/gated/sm90/job.cuh lays it out."""
    return tile_m // 16 * 2048 + 1024 + stages * 2 * BLOCK * (tile_m + 2 * tile_n)


def shared_bytes(tiling: Tiling) -> int:
    return block_bytes(tiling.tile_m, tiling.tile_n, tiling.stages)


def stages_within(budget: int, tile_m: int, tile_n: int) -> int:
    fixed = block_bytes(tile_m, tile_n, 0)
    return min((budget - fixed) // (block_bytes(tile_m, tile_n, 1) - fixed), _MAX_STAGES)


def ranked_tilings(card: Card, size: Size) -> Iterator[tuple[float, Tiling]]:
    """Each tiling, with its likely microseconds."""
    for tile_m, tile_n in TILES:
        stages = stages_within(card.shared_bytes, tile_m, tile_n)
        for cluster_m, cluster_n in _CLUSTERS:
            if size.m <= tile_m * (cluster_m - 1) or size.n <= tile_n * (cluster_n - 1):
                continue
            patches = ceil_div(size.m, tile_m * cluster_m) * ceil_div(size.n, tile_n * cluster_n)
            # No more clusters than it takes for the same number of waves: they then end together.
            waves = ceil_div(patches, card.clusters(cluster_m * cluster_n))
            walk = ceil_div(patches, waves), _BAND_ROWS // (tile_m * cluster_m)
            whole = 0, 1, ceil_div(size.k, BLOCK)
            tiling = Tiling(tile_m, tile_n, cluster_m, cluster_n, stages, *walk, *whole)
            both = size._replace(n=2 * size.n), tiling._replace(tile_n=2 * tile_n)
            yield kernel_time(*both, patches), tiling
