"""The Hopper kernels for fp32: see csrc/attention/wide/sm90."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from hpc_ops.attention.dealing import piece_table
from hpc_ops.attention.problem import BackwardCall, Call, Heads, Problem
from hpc_ops.attention.routes.key_parts import sum_parts, with_scratch
from hpc_ops.attention.routes.query_tiling import QueryTiling, query_tilings
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.library import launch
from hpc_ops.runtime.plans import Plan

_ROWS = 128
_PARTS = 3
_BACKWARD_DEPTH, _BACKWARD_STEP = 64, 64
_REASON = "fp32 as split bf16 products on Hopper"
# By depth and by whether the scores are general: the keys of a step.
_KEYS = {(64, False): [128, 96], (64, True): [96], (128, False): [64], (128, True): [64]}


class ForwardLaunch(NamedTuple):
    tiling: QueryTiling

    def __str__(self) -> str:
        return str(self.tiling)

    def run(self, device: int, call: Call) -> None:
        table = piece_table(call, call.size.queries // _ROWS)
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
        table = piece_table(call.forward, max(size.queries, size.keys) // _ROWS)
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


def takes(problem: Problem, backward: bool) -> bool:
    deepest = max(problem.size.depth, problem.size.value_depth)
    return deepest <= _BACKWARD_DEPTH and not problem.general if backward else deepest <= 128


def pays(problem: Problem) -> bool:
    """Whether there is enough work to make up for the pass that splits the heads."""
    size = problem.size
    return min(problem.longest or (size.queries, size.keys)) >= 256


def forward_plans(card: Card, problem: Problem) -> Iterator[Plan]:
    depth = 64 if max(problem.size.depth, problem.size.value_depth) <= 64 else 128
    for keys in _KEYS[depth, problem.general]:
        for tiling in query_tilings(card, problem, _ROWS, keys):
            launch = ForwardLaunch(tiling._replace(depth=depth))
            yield Plan("wgmma", _REASON, launch)


def backward_plans(card: Card, problem: Problem) -> Iterator[Plan]:
    size = problem.size._replace(kv_heads=problem.size.heads)
    queries, keys = (
        next(query_tilings(card, problem._replace(size=each), _ROWS, _BACKWARD_STEP))
        for each in (size, size._replace(queries=size.keys))
    )
    yield Plan("wgmma", _REASON, BackwardLaunch(queries, keys))
