"""Chooses how lanes share a dense row, how large a tile is, and how to multiply by a transpose."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import PACK_BYTES, ceil_div, next_power_of_two
from hpc_ops.runtime.planner import Planner
from hpc_ops.runtime.plans import Plan
from hpc_ops.sparse.unstructured import sorted_tiles
from hpc_ops.sparse.unstructured.pattern import CUT_STEPS

ALGORITHMS = ("scatter", "balanced")
# A lone thread's run is best odd, for the banks of shared memory.
_VECTOR_TILE_CUTS = (6, 14, 30)
_TILE_CUTS = (1, 2, 3, 5, 8)
# Dense rows beyond this do not stay in L2, so they are taken a line at a time.
_CACHED_BYTES = 2**25
_LINE_LANES = 8


class Problem(NamedTuple):
    # The output's rows plus the entries. Both counts are rounded up, so that matrices share plans.
    steps: int
    dense_rows: int
    width: int
    pack: int
    itemsize: int
    has_sorted_tiles: bool
    # For a product by the transpose: whether its pattern is at hand, or takes a sort.
    transpose: Literal["ready", "missing"] | None
    deterministic: bool


class Teams(NamedTuple):
    lanes: int
    # Zero for the kernel that has no tiles.
    tile_cuts: int = 0
    is_sorted: bool = False

    def __str__(self) -> str:
        tile = f"/tile{self.tile_cuts * CUT_STEPS}" if self.tile_cuts else ""
        return f"team{self.lanes}{tile}{'/sorted' * self.is_sorted}"


def team_lanes(width: int, pack: int) -> int:
    return min(next_power_of_two(width // pack), 32)


def _propose(card: Card, problem: Problem) -> Iterator[Plan]:
    scatter = []
    if problem.transpose and not problem.deterministic:
        teams = Teams(team_lanes(problem.width, problem.pack))
        scatter = [Plan("scatter", "atomic sums need no transpose", teams)]
    if problem.transpose == "missing":
        yield from scatter
    for teams in (_for_a_vector if problem.width == 1 else _for_a_matrix)(card, problem):
        slot_bytes = 4 if problem.width == 1 else 8
        shared = CUT_STEPS * (slot_bytes * teams.tile_cuts + 8 * problem.pack)
        yield Plan("balanced", "equal shares of entries and rows", teams, 0, shared)
    if problem.transpose == "ready":
        yield from scatter


def _for_a_vector(card: Card, problem: Problem) -> Iterator[Teams]:
    if problem.has_sorted_tiles:
        yield Teams(1, sorted_tiles.TILE_CUTS, True)
    wanted = 6 if problem.steps <= 2**17 else 14 if problem.steps <= 2**23 else 30
    for cuts in sorted(_VECTOR_TILE_CUTS, key=lambda cuts: abs(cuts - wanted)):
        yield Teams(1, cuts)


def _for_a_matrix(card: Card, problem: Problem) -> Iterator[Teams]:
    whole = team_lanes(problem.width, problem.pack)
    choices = [whole]
    if whole > _LINE_LANES and problem.pack * problem.itemsize == PACK_BYTES:
        is_large = problem.dense_rows * problem.width * problem.itemsize > _CACHED_BYTES
        choices.insert(0 if is_large else 1, _LINE_LANES)
    for lanes in choices:
        chunks = ceil_div(problem.width, lanes * problem.pack)
        filling = problem.steps * chunks // (CUT_STEPS * 4 * card.multiprocessors)
        wanted = min(filling, 5 if lanes > _LINE_LANES else 8)
        for cuts in sorted(_TILE_CUTS, key=lambda cuts: abs(cuts - wanted)):
            yield Teams(lanes, cuts)


planner = Planner("sparse.mm", _propose)
