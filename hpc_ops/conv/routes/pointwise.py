"""`pointwise`: a 1x1 convolution as a dense product."""

from hpc_ops.conv.problem import Offer, Problem
from hpc_ops.runtime.cards import Card


def offers(card: Card, problem: Problem) -> list[Offer]:
    return []
