"""The ways to cut a product into tiles on Hopper."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from hpc_ops.gemm.problem import Size
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import ceil_div, round_up

# The depth of a pipeline stage, and the rows of the squares that a tile is loaded in.
BLOCK = 64
# As compiled in csrc/gemm/sm90/kernel.cuh.
TILES = (
    *((64, width) for width in (64, 96, 128, 192, 256)),
    *((128, width) for width in (64, 96, 128, 160, 176, 192, 208, 224, 256)),
)
_CLUSTERS = ((1, 1), (2, 1), (1, 2))
_MAX_STAGES = 12
# The rows that are walked together, so that a wave of tiles is about square and shares L2.
_BAND_ROWS = 2048
# A weight up to this size stays in L2, and then row by row is the faster order.
_CACHED_ELEMENTS = 2**22
# `SplitSums` of csrc/tile/split_sum.cuh has a lane for each part but the first.
_MAX_LATER_PARTS = 32
# Fewer clusters that take as many waves keep their tiles in line, if they are nearly as many.
_LEAST_SHARE = 0.94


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
    """As `DenseJob` in csrc/gemm/sm90/kernel.cuh lays it out."""
    tile_n = round_up(tile_n, BLOCK)
    scratch_and_barriers = round_up(tile_m // 16 * (1152 + 2 * tile_n) + 256, 1024)
    return scratch_and_barriers + stages * 2 * BLOCK * (tile_m + tile_n)


class Grid(NamedTuple):
    """An output cut into patches, before they are dealt out."""

    tile_m: int
    tile_n: int
    cluster_m: int
    cluster_n: int
    stages: int
    # The clusters that run at once.
    resident: int
    patches: int


@cache
def _shapes(card: Card) -> list[tuple[int, int, int, int, int, int]]:
    shapes = []
    for tile in TILES:
        fixed = _shared_bytes(*tile, 0)
        stages = min((card.shared_bytes - fixed) // (_shared_bytes(*tile, 1) - fixed), _MAX_STAGES)
        shapes += [(*tile, m, n, stages, card.clusters(m * n)) for m, n in _CLUSTERS]
    return shapes


def grids(card: Card, size: Size, overlap: int) -> Iterator[Grid]:
    """Each tile begins with the last `overlap` columns of the one before."""
    batch, m, n, _ = size
    n = max(n - overlap, 1)
    for tile_m, tile_n, cluster_m, cluster_n, stages, resident in _shapes(card):
        if m > tile_m * (cluster_m - 1) and n > tile_n * (cluster_n - 1):
            patches = (
                batch * -(m // -(tile_m * cluster_m)) * -(n // ((overlap - tile_n) * cluster_n))
            )
            yield Grid(tile_m, tile_n, cluster_m, cluster_n, stages, resident, patches)


def _band(grid: Grid, size: Size) -> int:
    is_cached = size.n * size.k <= _CACHED_ELEMENTS
    return 1 if is_cached else _BAND_ROWS // (grid.tile_m * grid.cluster_m)


def unsplit(grid: Grid, size: Size) -> Tiling:
    clusters = ceil_div(grid.patches, ceil_div(grid.patches, grid.resident))
    if clusters < _LEAST_SHARE * grid.resident:
        clusters = min(grid.patches, grid.resident)
    return Tiling(*grid[:5], clusters, _band(grid, size), 0, 1, ceil_div(size.k, BLOCK))


def split(grid: Grid, size: Size, store_steps: float, load_steps: float) -> Tiling | None:
    """The best split along K of the last wave's patches, given what moving a part costs."""
    steps, tail = ceil_div(size.k, BLOCK), grid.patches % grid.resident
    if not tail:
        return None
    spare = grid.resident - tail
    # Loading a part costs the same however short it is, so there is a best number of them.
    most = min(spare // tail, int((steps / load_steps) ** 0.5), _MAX_LATER_PARTS)
    choices = []
    for parts in range(max(most - 1, 1), min(most + 2, _MAX_LATER_PARTS) + 1):
        # Spare clusters may each take several parts. The last is stored as the first parts end.
        turns = ceil_div(tail * parts, spare)
        if (length := int((steps - turns * store_steps) / (parts + turns))) > 0:
            first_steps = steps - parts * length
            choices.append((first_steps + parts * load_steps, parts, first_steps))
    if not choices:
        return None
    _, parts, first_steps = min(choices)
    clusters = min(grid.resident, grid.patches + tail * parts)
    return Tiling(*grid[:5], clusters, _band(grid, size), tail, parts + 1, first_steps)
