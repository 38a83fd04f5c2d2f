"""Thin products, whose output has few rows or few columns. Their factors are never copied."""

from collections.abc import Iterator

from hpc_ops.gemm.problem import Offer, Problem
from hpc_ops.gemm.routes.few_rows import direct, streamed
from hpc_ops.gemm.routes.few_rows.views import view_of
from hpc_ops.runtime.cards import Card


def offers(card: Card, problem: Problem) -> Iterator[Offer]:
    if view := view_of(problem):
        yield from streamed.offers(card, problem, view)
        yield from direct.offers(card, problem, view)
