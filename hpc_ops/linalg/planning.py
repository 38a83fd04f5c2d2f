"""How many threads share a matrix, and where it lies in shared memory."""

from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

import torch

from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import PACK_BYTES, ceil_div, next_power_of_two, round_up
from hpc_ops.runtime.planner import Planner
from hpc_ops.runtime.plans import Plan

ALGORITHMS = ("aten", "team", "thread")
# In the order of `Scalar` in csrc/linalg/linalg.h.
SCALARS = (torch.float32, torch.float64, torch.complex64)
MAX_SIZE = 128
_TINY = 4
_PANEL = 8
_WARP = 32
_BANKS_BYTES = 128
# What the search for pivots declares for itself.
_STATIC_BYTES = 64


class Task(IntEnum):
    """`Task` of csrc/linalg/linalg.h."""

    CHOLESKY = 0
    LU = 1
    LU_UNPIVOTED = 2
    SOLVE = 3
    LOWER = 4
    UPPER = 5
    UNIT_LOWER = 6
    UNIT_UPPER = 7
    LOWER_CHOLESKY_SOLVE = 8
    UPPER_CHOLESKY_SOLVE = 9
    LU_SOLVE = 10
    TRANSPOSED_LU_SOLVE = 11


class Problem(NamedTuple):
    """`Problem` of csrc/linalg/linalg.h."""

    scalar: int
    task: int
    batch: int
    rows: int
    columns: int
    sides: int


class Tiling(NamedTuple):
    """`Tiling` of csrc/linalg/linalg.h."""

    team: int
    threads: int
    sides: int
    pitch: int = 0
    sides_pitch: int = 0
    sides_offset: int = 0
    pivots_offset: int = 0
    footprint: int = 0
    by_rows: bool = False

    def __str__(self) -> str:
        sides = f"_sides{self.sides}" if self.sides else ""
        return f"threads{self.threads}{sides}" + "_rows" * self.by_rows


def _team_tiling(problem: Problem, sides: int) -> Tiling:
    itemsize = SCALARS[problem.scalar].itemsize
    run, rows = PACK_BYTES // itemsize, round_up(problem.rows, _PANEL)
    width = max(problem.rows, problem.columns, sides, _PANEL)
    team = next_power_of_two(width) if width < _WARP else round_up(width, _WARP)
    # The fp32 kernels are compiled for each team, and so for its pitch.
    columns = team if itemsize == 4 else round_up(problem.columns, _PANEL)
    # An odd number of runs spreads a column over the banks.
    pitch, sides_pitch = ((ceil_div(count, run) | 1) * run for count in (columns, sides))
    sides_offset = rows * pitch
    pivots_offset = sides_offset + (rows * sides_pitch if sides else 0)
    footprint = pivots_offset + rows * 4 // itemsize
    if team < _WARP:  # The teams of a warp start in different banks.
        footprint += (team - footprint) % (_BANKS_BYTES // itemsize)
    threads = max(team, 2 * _WARP)
    return Tiling(team, threads, sides, pitch, sides_pitch, sides_offset, pivots_offset, footprint)


def _shares_of_sides(problem: Problem) -> Iterator[int]:
    """Even shares of the right-hand sides, the widest first."""
    most = round_up(problem.rows, _WARP)
    for limit in (most, *(limit for limit in (64, 32, 16) if limit < most)):
        count = max(ceil_div(problem.sides, limit), 1)
        yield min(round_up(ceil_div(problem.sides, count), _TINY), problem.sides)


def _team_tilings(problem: Problem) -> Iterator[Tiling]:
    tilings = [_team_tiling(problem, sides) for sides in _shares_of_sides(problem)]
    if problem.rows > _WARP and 0 < problem.sides <= _PANEL:
        position = 0 if problem.sides == 1 else 1
        tilings.insert(position, tilings[0]._replace(by_rows=True))
    yield from dict.fromkeys(tilings)


def _team_plans(card: Card, problem: Problem) -> Iterator[Plan]:
    for tiling in _team_tilings(problem):
        elements = tiling.threads // tiling.team * tiling.footprint
        shared = elements * SCALARS[problem.scalar].itemsize + _STATIC_BYTES
        if shared <= card.shared_bytes:
            reason = f"{tiling.team} threads share a matrix in shared memory"
            yield Plan("team", reason, tiling, shared_bytes=shared)


def _torch_is_faster(problem: Problem) -> bool:
    """Large triangles of 8-byte elements leave a multiprocessor few warps, if sides are few too."""
    scalar, task, batch, rows, _, sides = problem
    if not Task.LOWER <= task <= Task.UNIT_UPPER or SCALARS[scalar].itemsize == 4 or rows <= _WARP:
        return False
    if batch == 1:
        return rows > 96 and sides <= 4096
    return batch > 256 and (2 if rows > 80 else 5) <= sides <= max(16, rows // 5)


def _propose(card: Card, problem: Problem) -> Iterator[Plan]:
    if prefers_torch := _torch_is_faster(problem):
        yield Plan(
            "aten", "torch is faster for large triangles with little else to do", vendor=True
        )
    if problem.rows == problem.columns <= _TINY:
        tiling = Tiling(1, 128, min(problem.sides, _TINY))
        yield Plan("thread", "a matrix fits one thread's registers", tiling)
    yield from _team_plans(card, problem)
    if not prefers_torch:
        yield Plan("aten", "the matrix does not fit in shared memory", vendor=True)


planner = Planner("linalg", _propose)
