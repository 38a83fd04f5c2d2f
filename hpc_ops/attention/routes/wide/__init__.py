"""Attention in fp32, as six bf16 products for each one."""

from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

import torch

from hpc_ops.attention.costs import Offer
from hpc_ops.attention.problem import Problem
from hpc_ops.attention.routes.wide import hopper, portable, stored
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.plans import Plan

_Route = Callable[[Card, Problem], Iterable[Offer]]


class _Routes(NamedTuple):
    anywhere: _Route
    on_hopper: _Route
    unfused: Callable[[Card, Problem, float], Iterable[Offer]]

    def plans(self, card: Card, problem: Problem) -> Iterator[Plan]:
        """The fastest first."""
        if problem.dtype != torch.float32:
            return
        offers = list(self.anywhere(card, problem))
        if card.is_hopper:
            offers += self.on_hopper(card, problem)
        offers += self.unfused(card, problem, min(offer.microseconds for offer in offers))
        yield from (offer.plan for offer in sorted(offers, key=attrgetter("microseconds")))


forward_plans = _Routes(portable.forward_offers, hopper.forward_offers, stored.forward_offers).plans
backward_plans = _Routes(
    portable.backward_offers, hopper.backward_offers, stored.backward_offers
).plans
