"""Products of a 16-bit input and a quantized weight, which the kernels decode in registers."""

from collections.abc import Iterator
from heapq import nsmallest

from hpc_ops.quant.problem import Offer, Problem
from hpc_ops.quant.routes.weights import direct, streamed, tiled
from hpc_ops.quant.routes.weights.launches import factors_of
from hpc_ops.runtime.cards import Card

ALGORITHMS = "weights_streamed", "weights_tiled", "weights_direct"

_OFFERED = 5


def offers(card: Card, problem: Problem) -> Iterator[Offer]:
    for route in (streamed, tiled, direct) if card.is_hopper else (direct,):
        if factors := factors_of(problem, in_whole_packs=route is direct):
            kernels = nsmallest(_OFFERED, route.kernels(card, factors))
            yield from map(factors.offer, kernels)
