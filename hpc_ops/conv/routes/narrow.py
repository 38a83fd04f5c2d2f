"""`narrow`: stems, patch embeddings and narrow groups."""

from hpc_ops.conv.problem import Offer, Problem
from hpc_ops.runtime.cards import Card


def offers(card: Card, problem: Problem) -> list[Offer]:
    return []
