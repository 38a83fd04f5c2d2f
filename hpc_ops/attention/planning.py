"""Lists the routes' plans. A specialist offers only where it is the faster.

In 16 bits, a call that would leave Hopper's large tiles nearly empty takes the portable kernels.
"""

from collections.abc import Iterator

from hpc_ops.attention.problem import Problem
from hpc_ops.attention.routes import backward, few_queries, forward, portable, short, wide
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.planner import Planner
from hpc_ops.runtime.plans import Plan

# Both passes of `mma` and of `wgmma` take any problem.
ALGORITHMS = ("mma", "wgmma")
# These take only the shapes that they are made for.
SPECIALISTS = ("short", "decode", "stored")


def _propose_forward(card: Card, problem: Problem) -> Iterator[Plan]:
    queries, seen = problem.size.queries, _keys_seen(problem)
    is_small = (queries <= 64 and seen <= 384) or (seen <= 64 and _wastes_tiles(problem))
    general = (portable, forward) if is_small else (forward, portable)
    for route in (short, few_queries, wide, *general):
        yield from route.forward_plans(card, problem)


def _propose_backward(card: Card, problem: Problem) -> Iterator[Plan]:
    size = problem.size
    is_small = (size.queries <= 32 and size.keys <= 192) or (
        size.keys <= 32 and _wastes_tiles(problem)
    )
    general = (portable, backward) if is_small else (backward, portable)
    for route in (short, wide, *general):
        yield from route.backward_plans(card, problem)


def _keys_seen(problem: Problem) -> int:
    size, band = problem.size, problem.band
    return size.keys if band.bottom_right else min(size.keys, size.queries + band.right)


def _wastes_tiles(problem: Problem) -> bool:
    """With few keys, Hopper's kernels still win if all they do is stream many queries."""
    return problem.general or problem.size.queries <= 128


forward_planner = Planner("attention", _propose_forward)
backward_planner = Planner("attention_backward", _propose_backward)
