"""The Hopper kernels for fp32: see csrc/attention/wide/sm90."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from hpc_ops.attention.dealing import piece_table
from hpc_ops.attention.problem import FAR, BackwardCall, Call, Heads, Problem
from hpc_ops.attention.routes.key_parts import sum_parts, with_scratch
from hpc_ops.attention.routes.query_tiling import QueryTiling, query_tilings
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import round_up
from hpc_ops.runtime.library import launch
from hpc_ops.runtime.plans import Plan

_PARTS = 3
_REASON = "fp32 as split bf16 products on Hopper"
# By depth: the rows that each compiled block holds, and those that it streams in a step.
_GENERAL_TILES = {64: (128, 96), 128: (128, 64), 192: (128, 32), 256: (64, 32)}
_PLAIN_TILES = _GENERAL_TILES | {64: (128, 128)}
_BACKWARD_TILES = {64: (128, 64), 128: (64, 32)}


class ForwardLaunch(NamedTuple):
    tiling: QueryTiling

    def __str__(self) -> str:
        return str(self.tiling)

    def run(self, device: int, call: Call) -> None:
        table = piece_table(call, call.size.queries // self.tiling.rows)
        parts = (_room_for_parts(heads, self.tiling.depth) for heads in call[:3])
        launch("attention_wide_forward_sm90", device, call, table, self.tiling, *parts)


class BackwardLaunch(NamedTuple):
    queries: QueryTiling
    keys: QueryTiling

    def __str__(self) -> str:
        return str(self.keys)

    def run(self, device: int, call: BackwardCall) -> None:
        q, k, v = call.forward[:3]
        size, depth = call.forward.size, self.keys.depth
        group = size.heads // size.kv_heads
        own = with_scratch(call, group)
        table = piece_table(call.forward, max(size.queries, size.keys) // self.keys.rows)
        sources = (q, 1), (k, group), (v, group), (call.grad, 1)
        parts = (_room_for_parts(heads, depth, copies) for heads, copies in sources)
        launch("attention_wide_backward_sm90", device, own, table, *self, *parts)
        sum_parts(call, own, group)


def _room_for_parts(source: Heads, depth: int, copies: int = 1) -> tuple[Heads, int, int, int, int]:
    """Fills a `Parts`."""
    tensor, has_batches, has_heads, _ = source
    batch, count, rows, _ = tensor.shape
    batch, count = batch if has_batches else 1, count * copies if has_heads else 1
    width = _PARTS * depth
    room = tensor.new_empty(batch * count * rows * width, dtype=torch.bfloat16)
    heads = room, has_batches and count * rows * width, has_heads and rows * width, width
    return heads, batch, count, rows, copies


def takes_backward(problem: Problem) -> bool:
    return _width(problem) in _BACKWARD_TILES and not problem.general


def pays(card: Card, problem: Problem, backward: bool) -> bool:
    """Whether there are enough scores for each row that must be split first."""
    size, (left, right, _) = problem.size, problem.band
    # The longest lengths are only hints, and must not change a result.
    sequences = 1 if problem.longest is None else size.batch
    queries, keys = size.queries / sequences, size.keys / sequences
    seen = keys if right == FAR else min(keys - min(queries, keys) / 2, left + right + 1)
    if not backward:
        keys *= size.kv_heads / size.heads
    elif queries > 4 * keys and size.batch * size.heads * keys < 64 * card.multiprocessors:
        # Too few blocks would hold all the keys.
        return False
    deepest = max(size.depth, size.value_depth)
    if deepest > 128:
        # Backward takes `mma` there, whose large scores round too unlike this forward pass's.
        return False
    least = 256 if deepest <= 32 else 56
    return queries * seen >= least * (queries + 2 * keys)


def forward_plans(card: Card, problem: Problem) -> Iterator[Plan]:
    width = _width(problem)
    tile = (_GENERAL_TILES if problem.general else _PLAIN_TILES)[width]
    for tiling in query_tilings(card, problem, *tile):
        yield Plan("wgmma", _REASON, ForwardLaunch(tiling._replace(depth=width)))


def backward_plans(card: Card, problem: Problem) -> Iterator[Plan]:
    width, size = _width(problem), problem.size._replace(kv_heads=problem.size.heads)
    problems = (problem._replace(size=each) for each in (size, size._replace(queries=size.keys)))
    tilings = (next(query_tilings(card, each, *_BACKWARD_TILES[width])) for each in problems)
    yield Plan("wgmma", _REASON, BackwardLaunch(*(each._replace(depth=width) for each in tilings)))


def _width(problem: Problem) -> int:
    return round_up(max(problem.size.depth, problem.size.value_depth), 64)
