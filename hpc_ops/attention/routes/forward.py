"""The Hopper kernel for the forward pass in 16 bits."""

from collections.abc import Iterator
from typing import NamedTuple

from hpc_ops.attention.dealing import piece_table
from hpc_ops.attention.problem import Call, Problem
from hpc_ops.attention.routes.query_tiling import QueryTiling, compiled_depth, query_tilings
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.library import launch
from hpc_ops.runtime.plans import Plan

# By depth: the rows and keys of each compiled tile.
_GENERAL_TILES = {64: (128, 128, 0), 96: (128, 128, 0), 128: (128, 96, 0), 256: (128, 64, 0)}
_PLAIN_TILES = {
    64: ((192, 128, 0), (192, 128, 4), (128, 128, 0), (128, 128, 4)),
    96: ((128, 128, 0),),
    128: ((128, 128, 0),),
    256: ((128, 80, 0),),
}


class ForwardLaunch(NamedTuple):
    tiling: QueryTiling
    variant: int

    def __str__(self) -> str:
        return f"{self.tiling}/v{self.variant}"

    def run(self, device: int, call: Call) -> None:
        table = piece_table(call, call.size.queries // self.tiling.rows)
        launch("attention_forward_sm90", device, call, table, *self)


def forward_plans(card: Card, problem: Problem) -> Iterator[Plan]:
    if not card.is_hopper or problem.dtype.itemsize != 2:
        return
    depth = compiled_depth(problem.size)
    for rows, keys, variant in [_GENERAL_TILES[depth]] if problem.general else _PLAIN_TILES[depth]:
        for tiling in query_tilings(card, problem, rows, keys):
            yield Plan("wgmma", "the general kernel on Hopper", ForwardLaunch(tiling, variant))
