"""A model of the time of a kernel whose blocks hold rows of one side and stream the other's."""

from typing import NamedTuple

from hpc_ops.attention.problem import FAR, Problem
from hpc_ops.runtime.layout import ceil_div, round_up
from hpc_ops.runtime.plans import Plan

_SUMMING_US = 8
_SUMMED_BYTES_PER_US = 1.5e6


class Offer(NamedTuple):
    microseconds: float
    plan: Plan


class Costs(NamedTuple):
    """In microseconds on an H100, fitted to random calls."""

    launch: float
    # More for a general problem, whose code is long and starts cold.
    general: float
    # For each tile, and for each thousand of the values that it holds.
    tile: float
    held: float
    # For each step, and for each million of its scores times the depth.
    step: float
    products: float


class Work(NamedTuple):
    """Of one kernel."""

    rows: int
    step: int
    depth: int
    tiles: int
    # The tiles that run at once.
    resident: int
    holds_keys: bool = False
    # Each tile's share of what the band lets it see: more for a group, less for a part.
    share: float = 1
    # What a tile takes though it sees nothing.
    least_steps: int = 1


def likely_time(problem: Problem, work: Work, costs: Costs) -> float:
    step = costs.step + costs.products * work.rows * work.step * work.depth / 1e6
    tile = costs.tile + costs.held * work.rows * work.depth / 1e3
    steps = (
        max(work.share * rows / work.step, work.least_steps) for rows in _streamed(problem, work)
    )
    mean, most = (tile + step * count for count in steps)
    launch = costs.launch + costs.general * problem.general
    return launch + max(mean * ceil_div(work.tiles, work.resident), most)


def summing_time(problem: Problem, parts: int) -> float:
    """For the gradients of k and v: see routes/key_parts.py."""
    size = problem.size
    rows = size.kv_heads * size.keys * (size.batch if problem.longest is None else 1)
    moved = (parts + 1) * rows * (size.depth + size.value_depth) * problem.dtype.itemsize
    return _SUMMING_US + moved / _SUMMED_BYTES_PER_US if parts > 1 else 0


def _streamed(problem: Problem, work: Work) -> tuple[float, float]:
    """The rows that a tile streams on average and at most, in whole steps."""
    size, (left, right, bottom_right) = problem.size, problem.band
    # The longest lengths are only hints, and must not change a result.
    sequences = 1 if problem.longest is None else size.batch
    queries, keys = ceil_div(size.queries, sequences), ceil_div(size.keys, sequences)
    seen = keys if bottom_right else min(keys, queries + right)
    most = min(queries if work.holds_keys else seen, left + right + work.rows)
    mean = whole = round_up(most, work.step)
    if left == FAR and right != FAR:
        mean = max(whole - max(min(queries, keys) - work.rows, 0) // 2, whole // 2)
    return mean * (seen / keys if work.holds_keys else 1), whole
