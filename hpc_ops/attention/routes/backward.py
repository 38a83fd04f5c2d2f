"""The Hopper kernels for the backward pass in 16 bits: see csrc/attention/backward/sm90."""

from collections.abc import Iterator
from typing import NamedTuple

from hpc_ops.attention.dealing import Dealing, deal, piece_count, piece_table, section_rounds
from hpc_ops.attention.problem import FAR, BackwardCall, Problem
from hpc_ops.attention.routes.key_parts import key_parts, sum_parts, with_scratch
from hpc_ops.attention.routes.query_tiling import QueryTiling, compiled_depth, query_tilings
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.library import launch
from hpc_ops.runtime.plans import Plan

_QUERY_ROWS = 128
# The keys that a query must see for two products to cost more than zeroing and rounding its sums.
_ATOMIC_KEYS = {64: 900, 96: 1800, 128: 1400}
# A mask or dropout is then worked out once, and not twice. Packed sequences miss L2 more often.
_GENERAL_SHARE, _PACKED_SHARE = {64: 0.2, 96: 0.2, 128: 0.35}, 2
# So few sums stay in L2, where they cost less.
_CACHED_SUMS, _CACHED_SHARE = 2**22, 0.3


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
        parts = keys.head_parts * keys.row_parts
        own = with_scratch(call, parts)
        table = piece_table(call.forward, pieces)
        launch("attention_backward_sm90", device, own, table, (sums, keys.depth), keys, queries)
        sum_parts(call, own, parts)


def _tile_keys(depth: int) -> int:
    return 64 if depth > 128 else 128


def backward_plans(card: Card, problem: Problem) -> Iterator[Plan]:
    if not card.is_hopper or problem.dtype.itemsize != 2:
        return
    size, general, depth = problem.size, problem.general, compiled_depth(problem.size)
    pieces = piece_count(problem, _tile_keys(depth), size.keys)
    lanes = size.kv_heads * (size.batch if problem.longest is None else 1)
    step_keys = (32 if general else 48) if depth > 128 else 64 if general else 128
    queries = next(query_tilings(card, problem, _QUERY_ROWS, step_keys))
    ways = [False]
    if depth <= 128 and not (problem.has_cap or problem.wants_mask_grad or problem.deterministic):
        ways.insert(0 if _keys_seen(problem) >= _least_atomic_keys(problem, depth) else 1, True)
    for parts in dict.fromkeys([key_parts(card.multiprocessors, problem, lanes * pieces), (1, 1)]):
        all_lanes = lanes * parts[0] * parts[1]
        for atomic in ways:
            # The atomic sums of a longer section would leave L2.
            rounds = min(section_rounds(problem), 2) if atomic else section_rounds(problem)
            dealing = deal(card.multiprocessors, all_lanes, pieces, rounds)
            config = BackwardLaunch(KeyTiling(depth, general, *parts, dealing), queries, atomic)
            yield Plan("wgmma", "the general kernels on Hopper", config)


def _least_atomic_keys(problem: Problem, depth: int) -> float:
    size, is_packed = problem.size, problem.longest is not None
    share = _GENERAL_SHARE[depth] if problem.general else _PACKED_SHARE if is_packed else 1
    sums = size.heads * size.queries * depth * (1 if is_packed else size.batch)
    return _ATOMIC_KEYS[depth] * share * (_CACHED_SHARE if sums <= _CACHED_SUMS else 1)


def _keys_seen(problem: Problem) -> float:
    left, right, _ = problem.band
    keys = problem.size.keys if problem.longest is None else problem.size.keys / problem.size.batch
    return keys if right == FAR else min(keys / 2, left + right)
