"""The teaching steps `naive` and `im2col`."""

from hpc_ops.conv.problem import Offer, Problem
from hpc_ops.runtime.cards import Card


def offers(card: Card, problem: Problem) -> list[Offer]:
    return []
