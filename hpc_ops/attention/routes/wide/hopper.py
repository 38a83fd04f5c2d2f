"""The Hopper kernels for fp32: see csrc/attention/wide/sm90."""

from collections.abc import Iterator
from typing import NamedTuple

from hpc_ops.attention.costs import Costs, Offer, Work, likely_time, summing_time
from hpc_ops.attention.dealing import deal, piece_count, piece_table
from hpc_ops.attention.problem import BackwardCall, Call, Problem
from hpc_ops.attention.routes.key_parts import sum_parts, with_scratch
from hpc_ops.attention.routes.query_tiling import QueryTiling
from hpc_ops.attention.routes.wide.portable import refined_statistics
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import ceil_div, round_up
from hpc_ops.runtime.library import launch
from hpc_ops.runtime.plans import Plan

_REASON = "fp32 as split bf16 products on Hopper"
# By depth: the rows that each compiled block holds, and those that it streams in a step.
_GENERAL_TILES = {64: (128, 96), 128: (128, 64), 192: (128, 32), 256: (64, 32)}
_PLAIN_TILES = _GENERAL_TILES | {64: (128, 128)}
# Two blocks share a deeper head.
_BACKWARD_TILES = {64: (128, 64), 96: (64, 32), 128: (64, 32)}
_FORWARD_COSTS = Costs(1.45, 2.21, 1.03, 0.14, 3.04, 1.87)
_BACKWARD_COSTS = Costs(1.91, 6.61, 0.55, 0.41, 3.08, 2.73)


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


def forward_offers(card: Card, problem: Problem) -> Iterator[Offer]:
    size = problem.size
    width = round_up(max(size.depth, size.value_depth), 64)
    tile = (_GENERAL_TILES if problem.general else _PLAIN_TILES)[width]
    tiling, work = _tiling(card, problem, width, tile)
    time = likely_time(problem, work, _FORWARD_COSTS)
    yield Offer(time, Plan("wgmma", _REASON, ForwardLaunch(tiling)))


def backward_offers(card: Card, problem: Problem) -> Iterator[Offer]:
    size = problem.size
    depth = max(size.depth, size.value_depth)
    cluster = ceil_div(depth, max(_BACKWARD_TILES))
    width = min(width for width in _BACKWARD_TILES if width * cluster >= depth)
    tile = _BACKWARD_TILES[width]
    queries, keys = (_tiling(card, problem, width, tile, cluster, side) for side in (False, True))
    time = sum(likely_time(problem, work, _BACKWARD_COSTS) for _, work in (queries, keys))
    time += summing_time(problem, size.heads // size.kv_heads)
    yield Offer(time, Plan("wgmma", _REASON, BackwardLaunch(queries[0], keys[0])))


def _tiling(
    card: Card,
    problem: Problem,
    width: int,
    tile: tuple[int, int],
    cluster: int = 1,
    holds_keys: bool = False,
) -> tuple[QueryTiling, Work]:
    size, resident = problem.size, card.clusters(cluster)
    lanes = size.heads * (size.batch if problem.longest is None else 1)
    pieces = piece_count(problem, tile[0], size.keys if holds_keys else size.queries)
    tiling = QueryTiling(width, *tile, problem.general, cluster, deal(resident, lanes, pieces))
    return tiling, Work(*tile, width, lanes * pieces, resident, holds_keys)
