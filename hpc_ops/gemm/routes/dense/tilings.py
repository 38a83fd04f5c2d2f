"""The ways to cut a product into tiles on Hopper."""

from collections.abc import Iterator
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
# A weight up to this size stays in L2, and then row by row is the faster order.
_CACHED_ELEMENTS = 2**22
# What storing a partial sum costs.
_PART_OVERHEAD_STEPS = 3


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
    first_steps: int

    def __str__(self) -> str:
        split = f"/split{self.splits}" if self.split_patches else ""
        return f"{self.tile_m}x{self.tile_n}/cluster{self.cluster_m}x{self.cluster_n}{split}"

    @property
    def cluster_size(self) -> int:
        return self.cluster_m * self.cluster_n

    @property
    def partial_sums(self) -> int:
        """The floats that `SplitSums` of csrc/tile/split_sum.cuh needs, flags included."""
        tiles = self.split_patches * (self.splits - 1) * self.cluster_size
        return tiles * self.tile_m // 16 * (16 * self.tile_n + 2)

    @property
    def shared_bytes(self) -> int:
        return _shared_bytes(self.tile_m, self.tile_n, self.stages)


def _shared_bytes(tile_m: int, tile_n: int, stages: int) -> int:
    """As `GemmBlock` in csrc/gemm/sm90/kernel.cuh lays it out."""
    tile_n = round_up(tile_n, BLOCK)
    scratch_and_barriers = round_up(tile_m // 16 * (1152 + 2 * tile_n) + 256, 1024)
    return scratch_and_barriers + stages * 2 * BLOCK * (tile_m + tile_n)


def tilings(card: Card, batch: int, m: int, n: int, k_blocks: int) -> Iterator[tuple[Tiling, int]]:
    """Each tiling, with the number of patches that it cuts the output into."""
    for tile_m, tile_n in _TILES:
        fixed = _shared_bytes(tile_m, tile_n, 0)
        stages = (card.shared_bytes - fixed) // (_shared_bytes(tile_m, tile_n, 1) - fixed)
        stages = min(stages, _MAX_STAGES)
        for cluster_m, cluster_n in _CLUSTERS:
            resident = card.clusters(cluster_m * cluster_n)
            patches = batch * ceil_div(m, tile_m * cluster_m) * ceil_div(n, tile_n * cluster_n)
            band = (
                1
                if n * k_blocks * BLOCK <= _CACHED_ELEMENTS
                else _BAND_ROWS // (tile_m * cluster_m)
            )
            shape = tile_m, tile_n, cluster_m, cluster_n, stages
            for split_patches, splits, first_steps in _splittings(patches, resident, k_blocks):
                clusters = min(resident, patches + split_patches * (splits - 1))
                yield Tiling(*shape, clusters, band, split_patches, splits, first_steps), patches


def _splittings(patches: int, resident: int, k_blocks: int) -> Iterator[tuple[int, int, int]]:
    """No split, and a split along K of the last wave's patches that fills the card."""
    yield 0, 1, k_blocks
    tail = patches % resident
    if tail and (splits := min(resident // tail, k_blocks // 2, 33)) > 1:
        steps = ceil_div(k_blocks, splits)
        yield tail, ceil_div(k_blocks, steps), steps
    elif 2 * tail > resident:
        # The few idle clusters each take the ends of several patches.
        ends = ceil_div(tail, resident - tail)
        if (steps := (k_blocks - _PART_OVERHEAD_STEPS * (ends - 1)) // (ends + 1)) > 0:
            yield tail, 2, k_blocks - steps
