"""Ranks what the routes offer for a quantized product."""

from operator import attrgetter
from typing import Any

from hpc_ops.quant.formats import SIZE_LIMIT
from hpc_ops.quant.problem import Factor, Offer, Problem
from hpc_ops.quant.routes import eight, general, weights
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.errors import bad_argument
from hpc_ops.runtime.planner import Planner
from hpc_ops.runtime.plans import Plan

_ROUTES = eight, weights, general


def ranked_offers(
    card: Card, m: int, n: int, k: int, x: Any, weight: Any, *rest: Any
) -> list[Offer]:
    """Takes a `Problem`'s fields, with plain tuples for the factors."""
    if max(m, n, k) > SIZE_LIMIT:
        raise bad_argument("quant.linear", "input", "make sides under 2^31", f"M, N, K = {m, n, k}")
    problem = Problem(m, n, k, Factor(*x), Factor(*weight), *rest)
    offers = [offer for route in _ROUTES for offer in route.offers(card, problem)]
    return sorted(offers, key=attrgetter("microseconds"))


def propose(card: Card, *problem: Any) -> list[Plan]:
    return [offer.plan for offer in ranked_offers(card, *problem)]


planner = Planner("quant.linear", propose)
