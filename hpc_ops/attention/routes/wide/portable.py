"""The fp32 kernels for every card: see csrc/attention/wide."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hpc_ops.attention.costs import Costs, Offer, Work, likely_time, summing_time
from hpc_ops.attention.dealing import Dealing, deal, piece_count, piece_table
from hpc_ops.attention.problem import BackwardCall, Call, Problem
from hpc_ops.attention.routes.key_parts import key_parts, sum_parts, with_scratch
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.library import launch
from hpc_ops.runtime.plans import Plan

# By depth: the warps of each compiled block, and the rows that it streams in a step.
_FORWARD_BLOCKS = {32: (4, 32), 64: (4, 32), 96: (8, 32), 128: (8, 32), 192: (8, 16), 256: (8, 16)}
_BACKWARD_BLOCKS = _FORWARD_BLOCKS | {64: (4, 16), 96: (8, 16), 128: (8, 16)}
_FORWARD_COSTS = Costs(0.01, 1.08, 0.84, 0.26, 1.52, 4.4)
_BACKWARD_COSTS = Costs(0.01, 0.04, 3.35, 0.2, 2.51, 0.02)
_REASON = "fp32 as split bf16 products"


class Tiling(NamedTuple):
    """Fills a `Tiling` of csrc/attention/wide/wide.h."""

    depth: int
    warps: int
    step: int
    dealing: Dealing

    def __str__(self) -> str:
        return f"{self.rows}x{self.step}"

    @property
    def rows(self) -> int:
        return _rows(self.depth, self.warps)

    def work(self, card: Card) -> Work:
        """The blocks of a multiprocessor share its rate, so they count as one of eight warps."""
        together = 8 // self.warps
        tiles, resident = self.dealing.hands, together * card.multiprocessors
        return Work(self.rows, self.step, self.depth * together, tiles, resident)


class ForwardLaunch(NamedTuple):
    tiling: Tiling

    def __str__(self) -> str:
        return str(self.tiling)

    def run(self, device: int, call: Call) -> None:
        table = piece_table(call, call.size.queries // self.tiling.rows)
        launch("attention_wide_forward", device, call, table, self.tiling)


class BackwardLaunch(NamedTuple):
    queries: Tiling
    keys: Tiling
    head_parts: int
    row_parts: int

    def __str__(self) -> str:
        return f"{self.keys}/parts{self.head_parts}x{self.row_parts}"

    def run(self, device: int, call: BackwardCall) -> None:
        size, parts = call.forward.size, self.head_parts * self.row_parts
        own = with_scratch(call, parts)
        table = piece_table(call.forward, max(size.queries, size.keys) // self.keys.rows)
        launch("attention_wide_backward", device, own, refined_statistics(call), table, *self)
        sum_parts(call, own, parts)


def refined_statistics(call: BackwardCall) -> tuple[Tensor, Tensor, bool]:
    """Fills a `Refined`."""
    lse, sums = call.forward.lse, call.mask_grad[0]
    is_fp64 = sums is not None and sums.dtype == torch.float64
    return torch.empty_like(lse), torch.empty_like(lse), is_fp64


def forward_offers(card: Card, problem: Problem) -> Iterator[Offer]:
    size, depth = problem.size, _compiled_depth(problem)
    warps, step = _FORWARD_BLOCKS[depth]
    dealing = _deal(card, problem, _rows(depth, warps), size.heads, size.queries)
    tiling = Tiling(depth, warps, step, dealing)
    time = likely_time(problem, tiling.work(card), _FORWARD_COSTS)
    yield Offer(time, Plan("mma", _REASON, ForwardLaunch(tiling)))


def backward_offers(card: Card, problem: Problem) -> Iterator[Offer]:
    size, depth = problem.size, _compiled_depth(problem)
    warps, step = _BACKWARD_BLOCKS[depth]
    rows = _rows(depth, warps)
    queries = Tiling(depth, warps, step, _deal(card, problem, rows, size.heads, size.queries))
    tiles = _deal(card, problem, rows, size.kv_heads, size.keys).hands
    query_work, group = queries.work(card), size.heads // size.kv_heads
    for parts in dict.fromkeys([key_parts(query_work.resident, problem, tiles), (1, 1)]):
        dealing = _deal(card, problem, rows, size.kv_heads * parts[0] * parts[1], size.keys)
        keys = queries._replace(dealing=dealing)
        share = group / parts[0] / parts[1]
        key_work = keys.work(card)._replace(holds_keys=True, share=share, least_steps=0)
        time = sum(likely_time(problem, work, _BACKWARD_COSTS) for work in (query_work, key_work))
        time += summing_time(problem, parts[0] * parts[1])
        yield Offer(time, Plan("mma", _REASON, BackwardLaunch(queries, keys, *parts)))


def _compiled_depth(problem: Problem) -> int:
    deepest = max(problem.size.depth, problem.size.value_depth)
    return min(depth for depth in _FORWARD_BLOCKS if depth >= deepest)


def _rows(depth: int, warps: int) -> int:
    """A warp has 16 rows of at most 64 columns."""
    return 16 * warps // (1 if depth <= 64 else 2 if depth <= 128 else 4)


def _deal(card: Card, problem: Problem, rows: int, heads: int, tokens: int) -> Dealing:
    lanes = heads * (problem.size.batch if problem.longest is None else 1)
    pieces = piece_count(problem, rows, tokens)
    return deal(2 * card.multiprocessors, lanes, pieces)._replace(hands=lanes * pieces)
