"""Ranks what the routes offer for a product, and cuBLAS among them."""

import math
from operator import attrgetter
from typing import Any

import torch

from hpc_ops.gemm.problem import Offer, Placement, Problem, Size
from hpc_ops.gemm.routes import cublas, dense, few_rows, ladder, pipelined, small, wide
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import ceil_div
from hpc_ops.runtime.planner import Planner, without_config
from hpc_ops.runtime.plans import Plan

# Each of these takes a product of any shape.
ALGORITHMS = (*ladder.STEPS, "pipelined", "cublas", "wgmma")
# These take only the shapes that they are made for.
SPECIALISTS = ("few_rows", "vector", "small")

_ROUTES = dense, wide, few_rows, small, pipelined, ladder
# The kernels' coordinates, and their counts of 64 x 64 tiles, are 32-bit.
_SIZE_LIMIT = 2**31 - 1024


def ranked_offers(
    card: Card,
    x: Placement,
    weight: Placement,
    residual: Placement | None,
    dtype: torch.dtype,
    out_dtype: torch.dtype,
    tf32: bool,
    biased: bool,
    activated: bool,
) -> list[Offer]:
    *batches, n, k = weight[0]
    batch = math.prod(batches)
    size = Size(batch, math.prod(x[0][:-1]) // batch, n, k)
    if max(*size, batch * ceil_div(size.m, 64) * ceil_div(n, 64)) > _SIZE_LIMIT:
        reason = "a size is past the kernels' limit of 2^31"
        return [Offer(math.inf, Plan("cublas", reason, vendor=True))]
    problem = Problem(size, x, weight, residual, dtype, out_dtype, tf32, biased, activated)
    offers = [offer for route in _ROUTES for offer in route.offers(card, problem)]
    time = cublas.likely_time(card, problem)
    offers.append(Offer(time, Plan("cublas", f"modelled at {time:.1f} us", vendor=True)))
    return sorted(offers, key=attrgetter("microseconds"))


def propose(card: Card, *problem: Any) -> list[Plan]:
    return [offer.plan for offer in ranked_offers(card, *problem)]


def for_other_shapes(algorithm: str | None) -> str | None:
    """What the other products of a call, such as its gradients, inherit from its `algorithm=`."""
    name = without_config(algorithm)
    return name if name in ALGORITHMS else None


planner = Planner("linear", propose)
