"""The Hopper kernel for the forward pass in 16 bits."""

from collections.abc import Iterator
from typing import NamedTuple

from hpc_ops.attention.dealing import piece_table
from hpc_ops.attention.problem import FAR, Call, Problem
from hpc_ops.attention.routes.query_tiling import QueryTiling, compiled_depth, query_tilings
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import ceil_div
from hpc_ops.runtime.library import launch
from hpc_ops.runtime.plans import Plan

# By depth: the rows and keys of each compiled tile.
_GENERAL_TILES = {64: (128, 128), 96: (128, 96), 128: (128, 96), 256: (128, 48)}
_PLAIN_TILES = {64: (128, 128), 96: (128, 128), 128: (128, 128), 256: (128, 80)}
# At a depth of 64 the exponentials take as long as the products, and a third warpgroup hides more.
_TALL_TILE = (192, 128)
_TALL_TILE_GAIN = 1.12


class ForwardLaunch(NamedTuple):
    tiling: QueryTiling

    def __str__(self) -> str:
        return str(self.tiling)

    def run(self, device: int, call: Call) -> None:
        table = piece_table(call, call.size.queries // self.tiling.rows)
        launch("attention_forward_sm90", device, call, table, self.tiling)


def forward_plans(card: Card, problem: Problem) -> Iterator[Plan]:
    if not card.is_hopper or problem.dtype.itemsize != 2:
        return
    depth = compiled_depth(problem.size)
    tiles = [(_GENERAL_TILES if problem.general else _PLAIN_TILES)[depth]]
    if depth == 64 and not problem.general:
        wins = _scores(card, problem, _TALL_TILE) < _TALL_TILE_GAIN * _scores(
            card, problem, tiles[0]
        )
        tiles.insert(0 if wins else 1, _TALL_TILE)
    for rows, keys in tiles:
        for tiling in query_tilings(card, problem, rows, keys):
            yield Plan("wgmma", "the general kernel on Hopper", ForwardLaunch(tiling))


def _scores(card: Card, problem: Problem, tile: tuple[int, int]) -> float:
    """What the busiest block computes, hidden scores included. A tile's ends cost about a step."""
    size, (rows, step), (left, right, _) = problem.size, tile, problem.band
    queries, keys = problem.longest or (size.queries, size.keys)
    seen = keys if right == FAR else min(keys / 2, left + right) + rows / 2 + step / 2
    tiles = size.batch * size.heads * ceil_div(max(queries, 1), rows)
    return (ceil_div(tiles, card.multiprocessors) * rows) * (seen + step)
