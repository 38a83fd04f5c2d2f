"""The ways to cut a product with an fp32 output into tiles."""

from collections.abc import Iterator
from enum import IntEnum
from functools import cache

from hpc_ops.gemm.problem import Size
from hpc_ops.gemm.routes.dense.tilings import Tiling
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import ceil_div


class Method(IntEnum):
    """In the order of `WideMethod` in csrc/gemm/wide/sm90/wide.h."""

    BF16 = 0
    FP16 = 1
    SPLIT = 2
    TF32 = 3

    @property
    def itemsize(self) -> int:
        return 2 if self < Method.SPLIT else 4


_HALF_TILES = (128, 256), (128, 192), (128, 128), (128, 64), (64, 64)
_TILES = {
    Method.BF16: _HALF_TILES,
    Method.FP16: _HALF_TILES,
    Method.SPLIT: ((128, 128), (128, 64), (128, 32)),
    Method.TF32: ((128, 256), (128, 192), (128, 128), (128, 64), (128, 32)),
}
_CLUSTERS = (1, 1), (2, 1), (1, 2)
# A stage holds this much of each row.
_LINE_BYTES = 128
_MAX_STAGES = 12
# Gathered values pass through L1, which has what the stages leave.
_MAX_GATHERED_STAGES = 4
_MAX_SPLITS = 33
_BAND_ROWS = 2048


def steps_of(method: Method, k: int) -> int:
    return ceil_div(k * method.itemsize, _LINE_BYTES)


def shared_bytes(method: Method, tile_m: int, tile_n: int, stages: int) -> int:
    """As the kernels lay it out: the epilogue's pieces, barriers, stages, and B's low parts."""
    low_parts = ceil_div(stages, 2) * tile_n if method == Method.SPLIT else 0
    return 1024 + _LINE_BYTES * (tile_m + stages * (tile_m + tile_n) + low_parts)


@cache
def _stages(limit: int, method: Method, tile_m: int, tile_n: int) -> int:
    counts = range(1, _MAX_STAGES + 1)
    return max(count for count in counts if shared_bytes(method, tile_m, tile_n, count) <= limit)


def tilings(card: Card, method: Method, size: Size, gathers: bool) -> Iterator[tuple[Tiling, int]]:
    """Each tiling, with the number of patches that it cuts the output into."""
    batch, m, n, k = size
    steps = steps_of(method, k)
    for tile_m, tile_n in _TILES[method]:
        if tile_n >= 2 * n and tile_n > _TILES[method][-1][1]:
            continue
        stages = _stages(card.shared_bytes, method, tile_m, tile_n)
        if gathers:
            stages = min(stages, _MAX_GATHERED_STAGES)
        for cluster_m, cluster_n in _CLUSTERS[: 1 if gathers else None]:
            if m <= tile_m * (cluster_m - 1) or n <= tile_n * (cluster_n - 1):
                continue
            resident = card.clusters(cluster_m * cluster_n)
            patches = batch * ceil_div(m, tile_m * cluster_m) * ceil_div(n, tile_n * cluster_n)
            shape = tile_m, tile_n, cluster_m, cluster_n, stages
            band = _BAND_ROWS // (tile_m * cluster_m)
            yield Tiling(*shape, min(resident, patches), band, 0, 1, steps), patches
            tail = patches % resident
            most = min(resident // tail, steps // 2, _MAX_SPLITS) if tail else 1
            # One block adds up the parts, so fewer of them may be faster.
            for first_steps in {ceil_div(steps, count) for count in (most, most // 2) if count > 1}:
                splits = ceil_div(steps, first_steps)
                clusters = min(resident, patches + tail * (splits - 1))
                yield Tiling(*shape, clusters, band, tail, splits, first_steps), patches
