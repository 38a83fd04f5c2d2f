from collections.abc import Iterator

from hpc_ops.attention.problem import Problem
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.plans import Plan


def forward_plans(card: Card, problem: Problem) -> Iterator[Plan]:
    yield from ()


def backward_plans(card: Card, problem: Problem) -> Iterator[Plan]:
    yield from ()
