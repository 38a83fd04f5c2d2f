"""Ranks the tilings by an estimate of their time."""

from hpc_ops.channel_norm.tiling import BACKWARD, Problem, Tiling, tilings
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.plans import Plan

ALGORITHMS = ("split", "fused")
_FUSED = "a block or a cluster has whole groups, so one kernel measures and normalizes them"
_SPLIT = "the whole card shares the groups: one kernel measures them, and another normalizes"


def propose(card: Card, problem: Problem) -> list[Plan]:
    ranked = sorted(tilings(card, problem), key=lambda tiling: _cost(card, problem, tiling))
    return [_plan(problem, tiling) for tiling in ranked]


def _plan(problem: Problem, tiling: Tiling) -> Plan:
    algorithm, reason = ("fused", _FUSED) if tiling.fused else ("split", _SPLIT)
    workspace_bytes = _workspace_sums(problem, tiling) * problem.kernel.sum_bytes
    return Plan(algorithm, reason, tiling, workspace_bytes, problem.shared_bytes(tiling))


def _workspace_sums(problem: Problem, tiling: Tiling) -> int:
    view = problem.view
    partials = view.channels * view.samples * tiling.parts
    if problem.kernel is not BACKWARD:
        return 0 if tiling.fused or problem.frozen else partials
    if tiling.fused:
        return 0 if view.samples == view.group == 1 else partials
    return partials + view.groups


def _cost(card: Card, problem: Problem, tiling: Tiling) -> float:
    waves = -(-problem.blocks(tiling) // (card.multiprocessors * problem.resident(card, tiling)))
    return waves * (problem.steps(tiling) + 8) * (1 if tiling.fused else 1.5)
