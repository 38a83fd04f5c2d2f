"""Models of the kernels' times in microseconds, fitted on an H100."""

from typing import Any, NamedTuple

from hpc_ops.conv.problem import Problem
from hpc_ops.conv.routes.hopper.operands import Arithmetic, Rearrangement
from hpc_ops.gemm.routes.concurrency import overlapped
from hpc_ops.runtime.layout import ceil_div


def copy_time(*copies: Rearrangement | None) -> float:
    moved = sum(c.elements * c.element_bytes + c.target_bytes for c in copies if c)
    return moved and 2.0 + moved / 2_700_000


def lead_nanoseconds(pixels: int) -> int:
    return 2 * pixels


class GatherTraits(NamedTuple):
    terms: int
    phases: int
    memory: float

    @classmethod
    def of(cls, problem: Problem, arithmetic: Arithmetic, phases: int, packed: bool) -> "GatherTraits":
        g = problem.geometry
        moved = (g.x_elements + g.y_elements + g.weight_elements) * problem.dtype.itemsize
        return cls(arithmetic.terms, phases, moved / 2_900_000)


def gather_time(traits: GatherTraits, tiling: Any, tiles: int, steps: int, loads: int) -> float:
    teams = tiling.channel_teams * tiling.pixel_teams
    lines = loads * tiling.box_pixels
    lines += steps * 64 * tiling.channel_teams * (not tiling.keeps_filters) / tiling.cluster_size
    loop = overlapped(4, steps * teams * tiling.pixels * 0.00118, lines * 0.0014, steps * 0.15)
    shares = tiling.splits * (traits.phases if tiling.spreads_phases else 1)
    tile = (loop * traits.terms + traits.phases * tiling.pixels * 0.003) / shares
    waves = ceil_div(tiles * shares, tiling.clusters)
    split = (tiling.splits > 1) * (1.5 + tiling.splits * tiling.pixels * 0.003)
    return 3 + split + overlapped(4, waves * tile, traits.memory)


class CorrelationTraits(NamedTuple):
    terms: int
    memory: float

    @classmethod
    def of(cls, problem: Problem, arithmetic: Arithmetic, packed: bool) -> "CorrelationTraits":
        g = problem.geometry
        return cls(arithmetic.terms, (g.x_elements + g.y_elements) * 2 * arithmetic.parts / 2_900_000)


def correlation_time(traits: CorrelationTraits, tiling: Any, tiles: int, steps: int, blocks: int) -> float:
    squares = tiling.channel_teams * tiling.strip_teams * tiling.squares
    step = overlapped(4, squares * 0.0755, tiling.stage_bytes / 128 * 0.0014, 0.12)
    tile = ceil_div(steps, tiling.splits) * traits.terms * step + 0.2 * squares
    split = (tiling.splits > 1) * (2 + tiles * tiling.splits * squares * 0.005)
    return 3 + split + overlapped(4, ceil_div(tiles * tiling.splits, blocks) * tile, traits.memory)
