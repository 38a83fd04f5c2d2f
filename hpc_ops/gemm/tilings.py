"""The ways to cut a product into tiles on Hopper, ranked by a model of their time."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import ceil_div, round_up

# Every tile's sides are multiples of this, and it is the depth of one pipeline stage.
BLOCK = 64
_TILES = ((128, 256), (128, 192), (128, 128), (128, 64), (64, 128), (64, 64))
_CLUSTERS = ((1, 1), (2, 1), (1, 2))
_MAX_STAGES = 12
# The rows that are walked together, so that a wave of tiles is about square and shares L2.
_BAND_ROWS = 2048


class Tiling(NamedTuple):
    """Fills a `Tiling` of csrc/tile/params.h, which says what each field means."""

    tile_m: int
    tile_n: int
    cluster_m: int
    cluster_n: int
    stages: int
    clusters: int
    band: int
    split_patches: int
    splits: int

    def __str__(self) -> str:
        split = f"/split{self.splits}" if self.split_patches else ""
        return f"{self.tile_m}x{self.tile_n}/cluster{self.cluster_m}x{self.cluster_n}{split}"

    @property
    def partial_sums(self) -> int:
        blocks = self.split_patches * self.splits * self.cluster_m * self.cluster_n
        return blocks * self.tile_m * self.tile_n

    @property
    def shared_bytes(self) -> int:
        return _shared_bytes(self.tile_m, self.tile_n, self.stages)


def _shared_bytes(tile_m: int, tile_n: int, stages: int) -> int:
    """As `GemmBlock` in csrc/gemm/sm90/kernel.cuh lays it out."""
    scratch_and_barriers = round_up(tile_m // 16 * (1024 + 2 * tile_n) + 256, 1024)
    return scratch_and_barriers + stages * 2 * BLOCK * (tile_m + tile_n)


@lru_cache(1024)
def ranked_tilings(
    card: Card, batch: int, m_blocks: int, n_blocks: int, k_blocks: int
) -> list[tuple[float, Tiling]]:
    """Tilings with their likely microseconds, fastest first. Sizes count whole BLOCKs."""
    return sorted(_timed_tilings(card, batch, m_blocks * BLOCK, n_blocks * BLOCK, k_blocks))


def _timed_tilings(
    card: Card, batch: int, m: int, n: int, k_blocks: int
) -> Iterator[tuple[float, Tiling]]:
    for tile_m, tile_n in _TILES:
        fixed = _shared_bytes(tile_m, tile_n, 0)
        stages = (card.shared_bytes - fixed) // (_shared_bytes(tile_m, tile_n, 1) - fixed)
        stages = min(stages, _MAX_STAGES)
        for cluster_m, cluster_n in _CLUSTERS:
            resident = card.clusters(cluster_m * cluster_n)
            tiles = batch * ceil_div(m, tile_m * cluster_m) * ceil_div(n, tile_n * cluster_n)
            band = _BAND_ROWS // (tile_m * cluster_m)
            for split_patches, splits in _splittings(tiles, resident, k_blocks):
                clusters = min(resident, tiles + split_patches * (splits - 1))
                shape = tile_m, tile_n, cluster_m, cluster_n
                tiling = Tiling(*shape, stages, clusters, band, split_patches, splits)
                yield _microseconds(tiling, tiles, k_blocks), tiling


def _splittings(tiles: int, resident: int, k_blocks: int) -> Iterator[tuple[int, int]]:
    """No split, and a split along K of the last wave's tiles that fills the card."""
    yield 0, 1
    tail = tiles % resident
    if tail and (splits := min(resident // tail, k_blocks // 2)) > 1:
        yield tail, ceil_div(k_blocks, ceil_div(k_blocks, splits))


def _microseconds(tiling: Tiling, tiles: int, k_blocks: int) -> float:
    tile_m, tile_n, cluster_m, cluster_n = tiling[:4]
    fetched = tile_m / cluster_n + tile_n / cluster_m
    step = max(tile_m * tile_n / 50_000, (tile_m + tile_n) / 900) + fetched / 10_000
    time = 2.5 + ceil_div(tiles - tiling.split_patches, tiling.clusters) * (k_blocks * step + 0.2)
    if tiling.split_patches:
        time += ceil_div(k_blocks, tiling.splits) * step + 2 + tiling.partial_sums / 500_000
    return time
