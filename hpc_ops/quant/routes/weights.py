"""Products of a float input and a quantized weight."""

from collections.abc import Iterator

from hpc_ops.quant.problem import Offer, Problem
from hpc_ops.runtime.cards import Card


def offers(card: Card, problem: Problem) -> Iterator[Offer]:
    yield from ()
