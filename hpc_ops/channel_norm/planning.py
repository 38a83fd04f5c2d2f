"""Ranks the tilings by an estimate of their time."""

from functools import partial

from hpc_ops.channel_norm.estimate import microseconds
from hpc_ops.channel_norm.tiling import MAX_COLUMN_WIDTH, Problem, Tiling, tilings
from hpc_ops.channel_norm.view import View
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import round_up
from hpc_ops.runtime.plans import Plan

ALGORITHMS = ("split", "fused")
_EXACT_RUNS = 128
# The kernels count in 32 bits, and have room for the rounding in `coarse`.
_MAX_COUNT = 2**30 + 2**27
_FUSED = "a block or a cluster has whole groups, so one kernel measures and normalizes them"
_SPLIT = "the whole card shares the groups: one kernel measures them, and another normalizes"


def coarse(view: View) -> View:
    """A view at most 1/16 larger and alike in alignment, whose tilings also suit this one.

    Planning takes milliseconds, which inputs of ever new sizes would otherwise pay on each call.
    """
    samples, runs, channels, width, group = view
    if runs > _EXACT_RUNS:
        runs = _coarse(runs)
    if width > MAX_COLUMN_WIDTH:
        width = _coarse(width)
    return View(samples, runs, channels, width, group)


def _coarse(size: int) -> int:
    misalignment = size & -size & 7
    return round_up(size, 1 << size.bit_length() - 5) + misalignment


def propose(card: Card, problem: Problem) -> list[Plan]:
    view = problem.view
    if max(problem.lane_packs(False), view.samples * view.channels) > _MAX_COUNT:
        raise RuntimeError(
            "hpc_ops: expected a norm's input to have under 2^30 pixels or 16-byte packs in a "
            f"channel, and 2^30 channels in all samples; got about {view}"
        )
    ranked = sorted(tilings(card, problem), key=partial(microseconds, card, problem))
    return [_plan(problem, tiling) for tiling in ranked]


def _plan(problem: Problem, tiling: Tiling) -> Plan:
    algorithm, reason = ("fused", _FUSED) if tiling.fused else ("split", _SPLIT)
    return Plan(
        algorithm, reason, tiling, problem.workspace_bytes(tiling), problem.shared_bytes(tiling)
    )
