from collections.abc import Iterator

from hpc_ops.gemm.problem import Offer, Problem
from hpc_ops.runtime.cards import Card

STEPS: tuple[str, ...] = ()


def offers(card: Card, problem: Problem) -> Iterator[Offer]:
    yield from ()
