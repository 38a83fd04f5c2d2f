"""`wgmma`: implicit GEMM on Hopper."""

from functools import lru_cache

from hpc_ops.conv import staging
from hpc_ops.conv.problem import GRADIENTS, INPUT_GRADIENT, WEIGHT_GRADIENT, Offer, Problem
from hpc_ops.conv.routes.hopper import both
from hpc_ops.conv.routes.hopper.correlation import Correlation, Correlations
from hpc_ops.conv.routes.hopper.gather import Gather, Gathers
from hpc_ops.conv.routes.hopper.operands import format_of
from hpc_ops.runtime.cards import Card

_OFFERED = 5
# A backward pass asks for each gradient's plans alone, and then together.
_gathers, _correlations = lru_cache(4)(Gathers), lru_cache(4)(Correlations)


def offers(card: Card, problem: Problem, count: int = _OFFERED) -> list[Offer]:
    if not card.is_hopper:
        return []
    timed: list[tuple[float, Gather | Correlation | both.Gradients]]
    x = format_of(problem.x_grad if problem.kind == INPUT_GRADIENT else problem.x)
    if problem.kind == GRADIENTS:
        if x != format_of(problem.x_grad):
            return []
        first = problem._replace(kind=INPUT_GRADIENT, x=None, weight_grad=None, biased=False)
        second = problem._replace(kind=WEIGHT_GRADIENT, weight=None, x_grad=None, weight_strides=())
        timed = [*both.best(_gathers(card, first), _correlations(card, second), count)]
    else:
        ways = _correlations if problem.kind == WEIGHT_GRADIENT else _gathers
        timed = [*ways(card, problem).best(count)]
    return [
        staging.offer(
            problem,
            "wgmma",
            config,
            time,
            x=x,
            y=format_of(problem.y),
            workspace_bytes=config.workspace_bytes,
            shared_bytes=config.shared_bytes,
        )
        for time, config in timed
    ]
