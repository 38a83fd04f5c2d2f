"""Ranks what the routes offer for a pass, and cuDNN among them."""

import math
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from hpc_ops.conv import staging
from hpc_ops.conv.formats import ANY, NCHW, NHWC, dense_formats, formats_of
from hpc_ops.conv.geometry import Geometry
from hpc_ops.conv.problem import GRADIENTS, INPUT_GRADIENT, WEIGHT_GRADIENT, Call, Offer, Problem
from hpc_ops.conv.routes import (
    cudnn,
    depthwise,
    hopper,
    narrow,
    pointwise,
    portable,
    steps,
    winograd,
)
from hpc_ops.runtime import config
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.planner import Planner
from hpc_ops.runtime.plans import Plan

# Each of these takes a convolution of any shape.
ALGORITHMS = ("naive", "im2col", "implicit", "cudnn")
# These take only the shapes that they are made for.
SPECIALISTS = ("wgmma", "winograd", "depthwise", "narrow", "pointwise")

_ROUTES = hopper, winograd, depthwise, narrow, pointwise, portable, steps, cudnn
# The kernels' coordinates are 32-bit.
_SIZE_LIMIT = 2**30


def problem_of(kind: str, geometry: Geometry, call: Call) -> tuple[Any, ...]:
    """The fields of a `Problem`."""
    x, weight, y, bias, residual, kept, activation, x_grad, weight_grad = call
    dtype = y.dtype
    return (
        kind,
        geometry,
        dtype,
        dtype is torch.float32 and torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32",
        torch._C._get_deterministic_algorithms() or torch._C._get_cudnn_deterministic(),
        None if x is None else formats_of(x),
        None if weight is None else formats_of(weight),
        formats_of(y),
        None if residual is None else formats_of(residual),
        None if x_grad is None else formats_of(x_grad),
        None if weight_grad is None else formats_of(weight_grad),
        () if weight is None else weight.stride(),
        bias is not None,
        activation is not None,
        kept is not None,
    )


def run(
    device: int,
    kind: str,
    geometry: Geometry,
    call: Call,
    algorithm: str | None = None,
    preferred: str | None = None,
) -> None:
    """`algorithm` must be able to run the pass; `preferred` runs it if it can."""
    planner(device, algorithm, preferred, *problem_of(kind, geometry, call)).config.run(
        device, call
    )


class Apart(NamedTuple):
    """Runs the two gradients one after the other, each by its own plan."""

    geometry: Geometry
    preferred: str | None

    def run(self, device: int, call: Call) -> None:
        x, weight, y, bias, _, _, _, x_grad, weight_grad = call
        first, second = (
            Call(None, weight, y, x_grad=x_grad),
            Call(x, None, y, bias, weight_grad=weight_grad),
        )
        run(device, INPUT_GRADIENT, self.geometry, first, None, self.preferred)
        run(device, WEIGHT_GRADIENT, self.geometry, second, None, self.preferred)

    def __str__(self) -> str:
        return "two passes"


def _apart(card: Card, problem: Problem, preferred: str | None) -> list[Offer]:
    """With the incoming gradient as it is, or else converted once for both passes."""
    g, offers = problem.geometry, []
    for format in (ANY, NCHW, NHWC):
        if problem.y & format:
            continue
        seen = problem._replace(y=dense_formats(g.y_shape, format)) if format else problem
        passes = (
            seen._replace(kind=INPUT_GRADIENT, x=None, weight_grad=None, biased=False),
            seen._replace(kind=WEIGHT_GRADIENT, weight=None, x_grad=None, weight_strides=()),
        )
        time = sum(_best_time(card, each) for each in passes)
        apart = Apart(g, preferred)
        offers.append(staging.offer(problem, "apart", apart, time, x=ANY, y=format, sums_bias=True))
    return offers


def _best_time(card: Card, problem: Problem) -> float:
    strict = config.current.strict
    usable = (
        time
        for time, plan in ranked_offers(card, problem)
        if not (plan.on_request or (strict and plan.vendor))
    )
    return next(usable, math.inf)


@lru_cache(16)
def ranked_offers(card: Card, problem: Problem) -> list[Offer]:
    g = problem.geometry
    reach = g.kernel_h * g.dilation_h + g.pad_h, g.kernel_w * g.dilation_w + g.pad_w
    walked = g.out_height * g.stride_h, g.out_width * g.stride_w
    if max(*g, *reach, *walked, g.pixels, g.out_pixels, g.weight_elements) >= _SIZE_LIMIT:
        return [cudnn.as_last_resort(problem, "a size is past the kernels' limit of 2^30")]
    offers = [offer for route in _ROUTES for offer in route.offers(card, problem)]
    return sorted(offers, key=attrgetter("microseconds"))


def propose(card: Card, preferred: str | None, *fields: Any) -> list[Plan]:
    problem = Problem(*fields)
    offers = ranked_offers(card, problem)
    apart = _apart(card, problem, preferred) if problem.kind == GRADIENTS else []
    plans = [offer.plan for offer in sorted(offers + apart, key=attrgetter("microseconds"))]
    if preferred is None:
        return plans
    named = [plan for plan in plans if preferred in (plan.algorithm, plan.name)]
    first = named or [plan for plan in plans if plan.algorithm == "apart"]
    return [plan._replace(on_request=False) for plan in first] + [
        p for p in plans if p not in first
    ]


planner = Planner("conv2d", propose)
