"""The Hopper kernels for the backward pass in 16 bits: see csrc/attention/backward/sm90."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hpc_ops.attention.dealing import Dealing, deal, piece_count, piece_table
from hpc_ops.attention.problem import FAR, BackwardCall, Heads, Problem
from hpc_ops.attention.routes.query_tiling import QueryTiling, compiled_depth, query_tilings
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import ceil_div
from hpc_ops.runtime.library import launch
from hpc_ops.runtime.plans import Plan

_QUERY_ROWS = 128
# Fewer would not pay for a block's start and for summing the parts.
_LEAST_PART_ROWS = 256
# The keys that a query must see for two products to cost more than zeroing and rounding its sums.
_ATOMIC_KEYS = 1200


class KeyTiling(NamedTuple):
    """Fills a `KeyTiling`."""

    depth: int
    general: bool
    head_parts: int
    row_parts: int
    dealing: Dealing


class BackwardLaunch(NamedTuple):
    keys: KeyTiling
    queries: QueryTiling
    atomic: bool

    def __str__(self) -> str:
        kind = "atomic" if self.atomic else self.queries
        return f"{kind}/parts{self.keys.head_parts}x{self.keys.row_parts}"

    def run(self, device: int, call: BackwardCall) -> None:
        keys, queries, atomic = self
        lse, size = call.forward.lse, call.forward.size
        pieces = max(size.keys // _tile_keys(keys.depth), size.queries // _QUERY_ROWS)
        sums = lse.new_empty(lse.numel() * keys.depth) if atomic else None
        own = call if call.deltas is not None else call._replace(deltas=torch.empty_like(lse))
        parts = keys.head_parts * keys.row_parts
        if parts > 1:
            own = own._replace(
                k_grad=_in_parts(call.k_grad, parts), v_grad=_in_parts(call.v_grad, parts)
            )
        table = piece_table(call.forward, pieces)
        launch("attention_backward_sm90", device, own, table, (sums, keys.depth), keys, queries)
        if parts > 1:
            for partial, whole in ((own.k_grad, call.k_grad), (own.v_grad, call.v_grad)):
                torch.sum(partial[0].unflatten(1, (-1, parts)), 2, out=whole[0])


def _in_parts(whole: Heads, parts: int) -> Heads:
    batch, heads, rows, depth = whole[0].shape
    partial: Tensor = whole[0].new_empty(batch, heads * parts, rows, depth)
    return partial, heads * parts * rows * depth, rows * depth, depth


def _tile_keys(depth: int) -> int:
    return 64 if depth > 128 else 128


def _parts(card: Card, problem: Problem, tiles: int) -> tuple[int, int]:
    """Enough for every multiprocessor to have tiles that even out."""
    size = problem.size
    group, wanted = size.heads // size.kv_heads, ceil_div(3 * card.multiprocessors // 2, tiles)
    head_parts = next(n for n in range(min(wanted, group), group + 1) if group % n == 0)
    rows = size.queries if problem.longest is None else problem.longest[0]
    return head_parts, max(min(wanted // head_parts, rows // _LEAST_PART_ROWS), 1)


def backward_plans(card: Card, problem: Problem) -> Iterator[Plan]:
    if not card.is_hopper or problem.dtype.itemsize != 2:
        return
    size, general, depth = problem.size, problem.general, compiled_depth(problem.size)
    pieces = piece_count(problem, _tile_keys(depth), size.keys)
    lanes = size.kv_heads * (size.batch if problem.longest is None else 1)
    step_keys = (32 if general else 48) if depth > 128 else 64 if general else 128
    queries = next(query_tilings(card, problem, _QUERY_ROWS, step_keys))
    ways = [False]
    if depth <= 128 and not (general or problem.deterministic):
        ways.insert(0 if _keys_seen(problem) >= _ATOMIC_KEYS else 1, True)
    for parts in dict.fromkeys([_parts(card, problem, lanes * pieces), (1, 1)]):
        dealing = deal(card.multiprocessors, lanes * parts[0] * parts[1], pieces)
        for atomic in ways:
            config = BackwardLaunch(KeyTiling(depth, general, *parts, dealing), queries, atomic)
            yield Plan("wgmma", "the general kernels on Hopper", config)


def _keys_seen(problem: Problem) -> float:
    left, right, _ = problem.band
    keys = problem.size.keys if problem.longest is None else problem.size.keys / problem.size.batch
    return keys if right == FAR else min(keys / 2, left + right)
