"""The ways to cut a product into tiles and ranges of K that are worth a look."""

from collections.abc import Iterator
from typing import NamedTuple

from hpc_ops.gemm.problem import Size
from hpc_ops.gemm.routes.pipelined.tiles import QUAD, Tile
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import ceil_div, round_up

_MAX_PARTS = 256
_MAX_PARTIAL_SUMS = 2**24
# A second launch costs as much as so many steps.
_STEPS_WORTH_A_LAUNCH = 6


class Split(NamedTuple):
    """Fills a `Split` of csrc/gemm/pipelined/pipelined.h, which says what each field means."""

    tile: int
    cluster: int
    parts: int
    depth: int

    def partial_sums(self, size: Size) -> int:
        return self.parts * _matrix_sums(size) if self.parts > 1 else 0


def count_tiles(size: Size, tile: Tile) -> int:
    return size.batch * ceil_div(size.m, tile.rows) * ceil_div(size.n, tile.columns)


def splits(card: Card, size: Size, index: int, tile: Tile) -> Iterator[Split]:
    """The whole of K first; then the cuts that fill the card about once, twice and four times."""
    steps, tiles = ceil_div(size.k, tile.depth), count_tiles(size, tile)
    yield Split(index, 1, 1, steps * tile.depth)
    widest = 1 if tile.is_large else card.cluster_sizes[-1]
    most_parts = min(_MAX_PARTS, _MAX_PARTIAL_SUMS // _matrix_sums(size))
    seen = {(1, 1)}
    for fills in (1, 2, 4):
        ranges = min(steps, fills * card.multiprocessors // tiles)
        if ranges < 2:
            continue
        cluster = min(widest, 1 << (ranges.bit_length() - 1))
        choices = [(cluster, 1)]
        if steps > _STEPS_WORTH_A_LAUNCH * cluster:
            choices += (cluster, min(most_parts, ranges // cluster)), (1, min(most_parts, ranges))
        for cluster, parts in choices:
            share = ceil_div(steps, cluster * max(parts, 1))
            parts = ceil_div(steps, cluster * share)
            if (cluster, parts) not in seen:
                seen.add((cluster, parts))
                yield Split(index, cluster, parts, share * tile.depth)


def _matrix_sums(size: Size) -> int:
    return size.batch * size.m * round_up(size.n, QUAD)
