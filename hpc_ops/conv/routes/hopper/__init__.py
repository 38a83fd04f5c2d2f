"""`wgmma`: implicit GEMM on Hopper."""

from heapq import nsmallest
from operator import itemgetter
from typing import NamedTuple

from hpc_ops.conv import staging
from hpc_ops.conv.problem import (
    GRADIENTS,
    INPUT_GRADIENT,
    WEIGHT_GRADIENT,
    Call,
    Offer,
    Problem,
)
from hpc_ops.conv.routes.hopper.correlation import Correlation, Correlations
from hpc_ops.conv.routes.hopper.costs import copy_time
from hpc_ops.conv.routes.hopper.gather import Gather, Gathers
from hpc_ops.conv.routes.hopper.operands import format_of, rearranged
from hpc_ops.runtime.activations import ACTIVATIONS
from hpc_ops.runtime.cards import Card

_OFFERED = 6


class BothGradients(NamedTuple):
    """Copies the incoming gradient once for both passes."""

    gather: Gather
    correlation: Correlation

    def run(self, device: int, call: Call) -> None:
        gather, correlation = self
        assert call.x is not None and call.weight is not None
        grad, weight = rearranged(device, call.y, gather.pixel_copy, call.weight, gather.filter_copy)
        outputs = call.x_grad, None, None, None, ACTIVATIONS[None].code, gather.is_packed
        gather.multiply(device, grad, weight, outputs)
        x, _ = rearranged(device, call.x, correlation.input_copy, grad, None)
        correlation.multiply(device, x, grad, call.weight_grad)

    def __str__(self) -> str:
        return f"{self.gather} and {self.correlation}"


def offers(card: Card, problem: Problem, count: int = _OFFERED) -> list[Offer]:
    if not card.is_hopper:
        return []
    if problem.kind == GRADIENTS:
        return _for_both(card, problem)
    timed: list[tuple[float, Gather]] | list[tuple[float, Correlation]]
    if problem.kind == WEIGHT_GRADIENT:
        timed = _correlations(card, problem, count)
    else:
        timed = _gathers(card, problem, count)
    return [
        staging.offer(
            problem,
            "wgmma",
            config,
            time,
            x=format_of(problem.x_grad if problem.kind == INPUT_GRADIENT else problem.x),
            y=format_of(problem.y),
            workspace_bytes=config.workspace_bytes,
            shared_bytes=config.plan.tiling.shared_bytes,
        )
        for time, config in timed
    ]


def _gathers(card: Card, problem: Problem, count: int) -> list[tuple[float, Gather]]:
    ways = Gathers(card, problem)
    copying = copy_time(ways.images.copy, ways.filters.copy)
    best = nsmallest(count, ways.timed(), key=itemgetter(0))
    return [(time + copying, ways.config(tiling, layout)) for time, tiling, layout in best]


def _correlations(card: Card, problem: Problem, count: int) -> list[tuple[float, Correlation]]:
    ways = Correlations(card, problem)
    copying = copy_time(ways.input.copy, ways.grad.copy)
    best = nsmallest(count, ways.timed(), key=itemgetter(0))
    return [(time + copying, ways.config(tiling, layout)) for time, tiling, layout in best]


def _for_both(card: Card, problem: Problem) -> list[Offer]:
    # Where formats alone call for a copy, the planner shares it by itself.
    is_cut = problem.dtype.itemsize == 4 and not problem.tf32
    if not is_cut or format_of(problem.x) != format_of(problem.x_grad):
        return []
    gathers, correlations = _gathers(card, problem, 1), _correlations(card, problem, 1)
    if not (gathers and correlations):
        return []
    (first, gather), (second, correlation) = gathers[0], correlations[0]
    saved = copy_time(correlation.input_copy, correlation.grad_copy)
    saved -= copy_time(correlation.input_copy)
    return [
        staging.offer(
            problem,
            "wgmma",
            BothGradients(gather, correlation),
            first + second - saved,
            x=format_of(problem.x),
            y=format_of(problem.y),
            workspace_bytes=gather.workspace_bytes + correlation.workspace_bytes,
        )
    ]
