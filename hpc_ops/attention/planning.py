"""Lists the routes' plans. A route that comes earlier offers only where it is the faster."""

from collections.abc import Iterator

from hpc_ops.attention.problem import Problem
from hpc_ops.attention.routes import backward, few_queries, forward, portable, short, wide
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.planner import Planner
from hpc_ops.runtime.plans import Plan

# Both passes of `mma` and of `wgmma` take any problem.
ALGORITHMS = ("mma", "wgmma")
# These take only the shapes that they are made for.
SPECIALISTS = ("short", "decode")


def _propose_forward(card: Card, problem: Problem) -> Iterator[Plan]:
    for route in (short, few_queries, forward, wide, portable):
        yield from route.forward_plans(card, problem)


def _propose_backward(card: Card, problem: Problem) -> Iterator[Plan]:
    for route in (short, backward, wide, portable):
        yield from route.backward_plans(card, problem)


forward_planner = Planner("attention", _propose_forward)
backward_planner = Planner("attention_backward", _propose_backward)
