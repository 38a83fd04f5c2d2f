"""`wgmma`: implicit GEMM on Hopper."""

from functools import lru_cache
from heapq import nsmallest
from operator import itemgetter

from hpc_ops.conv import staging
from hpc_ops.conv.formats import ANY, NCHW, NHWC
from hpc_ops.conv.problem import GRADIENTS, INPUT_GRADIENT, WEIGHT_GRADIENT, Offer, Problem
from hpc_ops.conv.routes.hopper import both, pass_back
from hpc_ops.conv.routes.hopper.correlation import Correlation, Correlations
from hpc_ops.conv.routes.hopper.gather import Gather, Gathers
from hpc_ops.conv.routes.hopper.operands import format_of
from hpc_ops.runtime.cards import Card

_OFFERED = 5
# On networks' 1x1 layers, the gathering kernel measures so much over its model.
_POINTWISE_US = 1.2
# A larger gradient in NCHW is stored in NHWC and copied, which is faster than scattering it.
_SCATTERED_ELEMENTS = 200_000
# A backward pass asks for each gradient's plans alone, and then together.
_gathers, _correlations = lru_cache(4)(Gathers), lru_cache(4)(Correlations)

_Timed = tuple[float, Gather | Correlation | both.Gradients | pass_back.PassBack]


def offers(card: Card, problem: Problem, count: int = _OFFERED) -> list[Offer]:
    if not card.is_hopper:
        return []
    turns = problem.weight_grad == NCHW and problem.geometry.weight_elements > _SCATTERED_ELEMENTS
    seen = problem._replace(weight_grad=NHWC) if turns else problem
    # The weight itself may have any strides.
    staged = problem._replace(weight=None)
    return [
        staging.offer(
            staged,
            "wgmma",
            config,
            time,
            x=format_of(problem.x_grad if problem.kind == INPUT_GRADIENT else problem.x),
            y=format_of(problem.y),
            weight=NHWC if turns else ANY,
            workspace_bytes=config.workspace_bytes,
            shared_bytes=config.shared_bytes,
        )
        for time, config in _best(card, seen, count)
    ]


def _best(card: Card, problem: Problem, count: int) -> list[_Timed]:
    if problem.kind != GRADIENTS:
        ways = _correlations if problem.kind == WEIGHT_GRADIENT else _gathers
        is_product = ways is _gathers and problem.geometry.is_pointwise
        extra = _POINTWISE_US * (is_product and problem.dtype.itemsize == 2)
        return [(time + extra, config) for time, config in ways(card, problem).best(count)]
    if format_of(problem.x) != format_of(problem.x_grad):
        return []
    first = problem._replace(kind=INPUT_GRADIENT, x=None, weight_grad=None, biased=False)
    second = problem._replace(kind=WEIGHT_GRADIENT, weight=None, x_grad=None, weight_strides=())
    gathers, correlations = _gathers(card, first), _correlations(card, second)
    timed: list[_Timed] = [*both.best(gathers, correlations, count)]
    return nsmallest(count, [*timed, *pass_back.timed(gathers, problem)], key=itemgetter(0))
