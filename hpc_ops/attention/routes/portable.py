"""The kernels for every card, in 16 bits: see csrc/attention/portable."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from hpc_ops.attention.dealing import Dealing, deal, piece_count, piece_table
from hpc_ops.attention.problem import BackwardCall, Call, Problem
from hpc_ops.attention.routes.key_parts import key_parts, sum_parts, with_scratch
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.library import launch
from hpc_ops.runtime.plans import Plan

_REASON = "the general kernels for every card"
_RESIDENT_BLOCKS = 2
# An A100's shared memory holds two blocks of the keys' kernel only if they take the shorter step.
_A100_SHARED_BYTES = 163 * 1024

# As `Kind` in csrc/attention/portable/portable.h.
_PLAIN, _DROPPING, _GENERAL = range(3)

# By depth and kind, the tiles of csrc/attention/portable/shapes.cuh: the rows that a block holds,
# and those that it streams at a time.
_Tiles = dict[int, tuple[list[tuple[int, int]], ...]]
_FORWARD: _Tiles = {
    32: ([(128, 64)], [(128, 128)], [(64, 64)]),
    64: ([(128, 128)], [(128, 64)], [(64, 64)]),
    96: ([(128, 64)], [(128, 48)], [(64, 64)]),
    128: ([(128, 64)], [(128, 32)], [(64, 64)]),
    256: ([(64, 64)], [(64, 64)], [(64, 32)]),
}
_QUERY_GRADIENT: _Tiles = {
    32: ([(128, 64)], [(128, 64)], [(64, 64)]),
    64: ([(128, 64)], [(128, 64)], [(64, 64)]),
    96: ([(128, 48)], [(128, 32)], [(64, 64)]),
    128: ([(128, 32)], [(128, 32)], [(64, 64)]),
    256: ([(64, 32)], [(64, 32)], [(64, 32)]),
}
_KEY_GRADIENTS: _Tiles = {
    32: ([(128, 48)], [(128, 48)], [(64, 32)]),
    64: ([(128, 32)], [(64, 64)], [(64, 32)]),
    96: ([(64, 64), (64, 48)], [(64, 48)], [(64, 32)]),
    128: ([(64, 48), (64, 32)], [(64, 32)], [(64, 32)]),
    256: ([(32, 32)], [(32, 32)], [(32, 32)]),
}


class Tiling(NamedTuple):
    """Fills a `Tiling`."""

    depth: int
    kind: int
    held: int
    step: int
    dealing: Dealing

    def __str__(self) -> str:
        return f"{self.held}x{self.step}"


class ForwardLaunch(NamedTuple):
    tiling: Tiling

    def __str__(self) -> str:
        return str(self.tiling)

    def run(self, device: int, call: Call) -> None:
        table = piece_table(call, call.size.queries // self.tiling.held)
        launch("attention_forward_portable", device, call, table, self.tiling)


class BackwardLaunch(NamedTuple):
    queries: Tiling
    keys: Tiling
    parts: tuple[int, int]

    def __str__(self) -> str:
        return f"{self.queries}/{self.keys}/parts{self.parts[0]}x{self.parts[1]}"

    def run(self, device: int, call: BackwardCall) -> None:
        size, parts = call.forward.size, self.parts[0] * self.parts[1]
        pieces = max(size.keys // self.keys.held, size.queries // self.queries.held)
        own = with_scratch(call, parts)
        launch("attention_backward_portable", device, own, piece_table(call.forward, pieces), *self)
        sum_parts(call, own, parts)


def _tilings(card: Card, problem: Problem, tiles: _Tiles, heads: int, side: int) -> list[Tiling]:
    """The likely faster first. `side` is 0 if the blocks hold queries, and 1 if keys."""
    size = problem.size
    depth = min(depth for depth in tiles if depth >= max(size.depth, size.value_depth))
    lanes = heads * (size.batch if problem.longest is None else 1)
    tokens = size.queries, size.keys

    def tiling(kind: int, held: int, step: int) -> Tiling:
        pieces = piece_count(problem, held, tokens[side])
        section = deal(_RESIDENT_BLOCKS * card.multiprocessors, lanes, pieces).section
        return Tiling(depth, kind, held, step, Dealing(lanes * pieces, section))

    general = tiling(_GENERAL, *tiles[depth][_GENERAL][0])
    kind = _DROPPING if problem.only_drops else _GENERAL if problem.general else _PLAIN
    if kind == _GENERAL:
        return [general]
    plain = [tiling(kind, *tile) for tile in tiles[depth][kind]]
    if side and card.shared_bytes == _A100_SHARED_BYTES:
        plain.reverse()
    if general.held == plain[0].held:
        return plain
    # Its smaller tile wastes less on short sequences, and makes more blocks for an idle card.
    is_short = (problem.longest or tokens)[side] <= general.held
    is_idle = plain[0].dealing.hands <= card.multiprocessors
    return [general, *plain] if is_short or is_idle else [*plain, general]


def forward_plans(card: Card, problem: Problem) -> Iterator[Plan]:
    if problem.dtype.itemsize != 2:
        return
    for tiling in _tilings(card, problem, _FORWARD, problem.size.heads, 0):
        yield Plan("mma", _REASON, ForwardLaunch(tiling))


def backward_plans(card: Card, problem: Problem) -> Iterator[Plan]:
    if problem.dtype.itemsize != 2:
        return
    size = problem.size
    blocks = _tilings(card, problem, _KEY_GRADIENTS, size.kv_heads, 1)[-1].dealing.hands
    wanted = key_parts(_RESIDENT_BLOCKS * card.multiprocessors, problem, blocks)
    for parts in dict.fromkeys([wanted, (1, 1)]):
        for queries, keys in product(
            _tilings(card, problem, _QUERY_GRADIENT, size.heads, 0),
            _tilings(card, problem, _KEY_GRADIENTS, size.kv_heads * parts[0] * parts[1], 1),
        ):
            yield Plan("mma", _REASON, BackwardLaunch(queries, keys, parts))
