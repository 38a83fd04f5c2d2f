"""Attention in fp32, as six bf16 products for each one."""

from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter

import torch

from hpc_ops.attention.costs import Offer
from hpc_ops.attention.problem import Problem
from hpc_ops.attention.routes.wide import hopper, portable
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.plans import Plan

_Route = Callable[[Card, Problem], Iterable[Offer]]


def forward_plans(card: Card, problem: Problem) -> Iterator[Plan]:
    return _fastest_first(card, problem, portable.forward_offers, hopper.forward_offers)


def backward_plans(card: Card, problem: Problem) -> Iterator[Plan]:
    return _fastest_first(card, problem, portable.backward_offers, hopper.backward_offers)


def _fastest_first(
    card: Card, problem: Problem, anywhere: _Route, on_hopper: _Route
) -> Iterator[Plan]:
    if problem.dtype == torch.float32:
        offers = [*anywhere(card, problem), *(on_hopper(card, problem) if card.is_hopper else ())]
        yield from (offer.plan for offer in sorted(offers, key=attrgetter("microseconds")))
