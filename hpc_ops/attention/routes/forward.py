"""The Hopper kernel for the forward pass in 16 bits."""

from collections.abc import Iterator
from typing import NamedTuple

from hpc_ops.attention.dealing import Dealing, deal, piece_count, piece_table
from hpc_ops.attention.problem import Call, Problem
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.library import launch
from hpc_ops.runtime.plans import Plan

# By depth: the rows and keys of each compiled tile.
_GENERAL_TILES = {64: (128, 128, 0), 96: (128, 128, 0), 128: (128, 128, 0), 256: (128, 64, 0)}
_PLAIN_TILES = {
    64: ((192, 128, 0), (192, 128, 1), (128, 128, 0), (128, 128, 1), (128, 208, 0)),
    96: ((128, 128, 0),),
    128: ((128, 128, 0), (128, 128, 1), (128, 176, 0)),
    256: ((128, 80, 0),),
}


class ForwardLaunch(NamedTuple):
    """After the first, these fill a `ForwardParams`."""

    packed_pieces: int
    depth: int
    rows: int
    keys: int
    general: bool
    cluster: int
    dealing: Dealing
    variant: int

    def __str__(self) -> str:
        return f"{self.rows}x{self.keys}/cluster{self.cluster}/v{self.variant}"

    def run(self, device: int, call: Call) -> None:
        table = piece_table(call.lse, self.packed_pieces) if self.packed_pieces else None
        launch("attention_forward_sm90", device, call, table, *self[1:])


def forward_plans(card: Card, problem: Problem) -> Iterator[Plan]:
    if not card.is_hopper or problem.dtype.itemsize != 2:
        return
    size, packed = problem.size, problem.longest is not None
    depth = min(depth for depth in _PLAIN_TILES if depth >= max(size.depth, size.value_depth))
    group = size.heads // size.kv_heads
    # A mask may hide other tiles from each head.
    clusters = (1, 2) if group % 2 == 0 and problem.mask_dtype is None else (1,)
    streamed = 2 * size.keys * (size.depth + size.value_depth)
    for rows, keys, variant in [_GENERAL_TILES[depth]] if problem.general else _PLAIN_TILES[depth]:
        pieces = piece_count(problem, rows, size.queries)
        for cluster in clusters:
            lanes = size.heads // cluster * (1 if packed else size.batch)
            dealing = deal(card.clusters(cluster), lanes, pieces, group // cluster, streamed)
            shape = depth, rows, keys, problem.general, cluster
            config = ForwardLaunch(pieces if packed else 0, *shape, dealing, variant)
            yield Plan("wgmma", "the general kernel on Hopper", config)
