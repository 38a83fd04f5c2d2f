"""The Hopper kernels for fp32: see csrc/attention/wide/sm90."""

from collections.abc import Iterator
from typing import NamedTuple

from hpc_ops.attention.dealing import deal, piece_count, piece_table
from hpc_ops.attention.problem import FAR, BackwardCall, Call, Problem
from hpc_ops.attention.routes.key_parts import sum_parts, with_scratch
from hpc_ops.attention.routes.query_tiling import QueryTiling
from hpc_ops.attention.routes.wide.portable import refined_statistics
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import round_up
from hpc_ops.runtime.library import launch
from hpc_ops.runtime.plans import Plan

_REASON = "fp32 as split bf16 products on Hopper"
# By depth: the rows that each compiled block holds, and those that it streams in a step.
_GENERAL_TILES = {64: (128, 96), 128: (128, 64), 192: (128, 32), 256: (64, 32)}
_PLAIN_TILES = _GENERAL_TILES | {64: (128, 128)}
# Two blocks share a deeper head.
_BACKWARD_TILES = {64: (128, 64), 128: (64, 32)}


class ForwardLaunch(NamedTuple):
    tiling: QueryTiling

    def __str__(self) -> str:
        return str(self.tiling)

    def run(self, device: int, call: Call) -> None:
        table = piece_table(call, call.size.queries // self.tiling.rows)
        launch("attention_wide_forward_sm90", device, call, table, self.tiling)


class BackwardLaunch(NamedTuple):
    queries: QueryTiling
    keys: QueryTiling

    def __str__(self) -> str:
        return str(self.keys)

    def run(self, device: int, call: BackwardCall) -> None:
        size = call.forward.size
        group = size.heads // size.kv_heads
        own = with_scratch(call, group)
        table = piece_table(call.forward, max(size.queries, size.keys) // self.keys.rows)
        launch("attention_wide_backward_sm90", device, own, refined_statistics(call), table, *self)
        sum_parts(call, own, group)


def pays(card: Card, problem: Problem, backward: bool) -> bool:
    return True


def forward_plans(card: Card, problem: Problem) -> Iterator[Plan]:
    width = _width(problem)
    tile = (_GENERAL_TILES if problem.general else _PLAIN_TILES)[width]
    tiling = _tiling(card, problem, problem.size.queries, width, tile)
    yield Plan("wgmma", _REASON, ForwardLaunch(tiling))


def backward_plans(card: Card, problem: Problem) -> Iterator[Plan]:
    width = min(_width(problem), max(_BACKWARD_TILES))
    cluster = 2 if width < _width(problem) else 1
    tilings = (
        _tiling(card, problem, tokens, width, _BACKWARD_TILES[width], cluster)
        for tokens in (problem.size.queries, problem.size.keys)
    )
    yield Plan("wgmma", _REASON, BackwardLaunch(*tilings))


def _tiling(
    card: Card, problem: Problem, tokens: int, width: int, tile: tuple[int, int], cluster: int = 1
) -> QueryTiling:
    lanes = problem.size.heads * (problem.size.batch if problem.longest is None else 1)
    dealing = deal(card.clusters(cluster), lanes, piece_count(problem, tile[0], tokens))
    return QueryTiling(width, *tile, problem.general, cluster, dealing)


def _width(problem: Problem) -> int:
    return round_up(max(problem.size.depth, problem.size.value_depth), 64)
