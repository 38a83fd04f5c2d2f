"""Chooses how lanes share a dense row, how large a tile is, and how to multiply by a transpose."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import ceil_div, next_power_of_two
from hpc_ops.runtime.planner import Planner
from hpc_ops.runtime.plans import Plan
from hpc_ops.sparse.unstructured.pattern import CUT_STEPS

ALGORITHMS = ("scatter", "balanced")
_TILE_CUTS = (1, 2, 3, 5, 7, 8)


class Problem(NamedTuple):
    # The output's rows plus the entries, rounded up so that similar matrices share a plan.
    steps: int
    dense_rows: int
    width: int
    pack: int
    itemsize: int
    # For a product by the transpose: whether its pattern is at hand, or takes a sort.
    transpose: Literal["ready", "missing"] | None
    deterministic: bool


class Teams(NamedTuple):
    lanes: int
    # Zero for the kernels that have no tiles.
    tile_cuts: int = 0
    hint: int = 0

    def __str__(self) -> str:
        return f"team{self.lanes}" + (f"/tile{self.tile_cuts * CUT_STEPS}" * (self.tile_cuts > 0))


def team_lanes(width: int, pack: int) -> int:
    return min(next_power_of_two(width // pack), 32)


def _propose(card: Card, problem: Problem) -> Iterator[Plan]:
    lanes = team_lanes(problem.width, problem.pack)
    scatter = []
    if problem.transpose and not problem.deterministic:
        scatter = [Plan("scatter", "atomic sums need no transpose", Teams(lanes))]
    if problem.transpose == "missing":
        yield from scatter
    chunks = ceil_div(problem.width, lanes * problem.pack)
    filling = problem.steps * chunks // (CUT_STEPS * 4 * card.multiprocessors)
    wanted = min(7, filling)
    for cuts in sorted(_TILE_CUTS, key=lambda cuts: abs(cuts - wanted)):
        shared = CUT_STEPS * 8 * (cuts + problem.pack)
        yield Plan("balanced", "equal shares of entries and rows", Teams(lanes, cuts), 0, shared)
    if problem.transpose == "ready":
        yield from scatter


planner = Planner("sparse.mm", _propose)
