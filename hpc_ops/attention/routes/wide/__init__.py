"""Attention in fp32, as six bf16 products for each one."""

from collections.abc import Iterator
from types import ModuleType

import torch

from hpc_ops.attention.problem import Problem
from hpc_ops.attention.routes.wide import hopper, portable
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.plans import Plan


def forward_plans(card: Card, problem: Problem) -> Iterator[Plan]:
    for route in _routes(card, problem, backward=False):
        yield from route.forward_plans(card, problem)


def backward_plans(card: Card, problem: Problem) -> Iterator[Plan]:
    for route in _routes(card, problem, backward=True):
        yield from route.backward_plans(card, problem)


def _routes(card: Card, problem: Problem, backward: bool) -> list[ModuleType]:
    if problem.dtype != torch.float32:
        return []
    if not card.is_hopper:
        return [portable]
    return [hopper, portable] if hopper.pays(card, problem, backward) else [portable, hopper]
