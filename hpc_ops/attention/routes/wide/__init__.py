"""Attention in fp32, as six bf16 products for each one."""

from collections.abc import Iterator

import torch

from hpc_ops.attention.problem import Problem
from hpc_ops.attention.routes.wide import hopper, portable
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.plans import Plan


def forward_plans(card: Card, problem: Problem) -> Iterator[Plan]:
    if problem.dtype != torch.float32:
        return
    routes = [portable.forward_plans]
    if card.is_hopper and hopper.takes(problem):
        routes.insert(0 if hopper.pays(problem) else 1, hopper.forward_plans)
    for route in routes:
        yield from route(card, problem)


def backward_plans(card: Card, problem: Problem) -> Iterator[Plan]:
    if problem.dtype == torch.float32:
        yield from portable.backward_plans(card, problem)


def serving(algorithm: str | None, problem: Problem, backward: bool = False) -> str | None:
    """The algorithm that runs when this one is named. Not all of fp32 has a Hopper kernel."""
    if algorithm == "wgmma" and problem.dtype == torch.float32:
        return "mma" if backward or not hopper.takes(problem) else algorithm
    return algorithm
