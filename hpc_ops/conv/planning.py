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
from hpc_ops.runtime.layout import PACK_BYTES
from hpc_ops.runtime.planner import Planner
from hpc_ops.runtime.plans import Plan

# Each of these takes a convolution of any shape.
ALGORITHMS = ("naive", "im2col", "implicit", "cudnn")
# These take only the shapes that they are made for.
SPECIALISTS = ("wgmma", "winograd", "depthwise", "narrow", "pointwise")

_ROUTES = hopper, winograd, depthwise, narrow, pointwise, portable, steps, cudnn
# The kernels' coordinates are 32-bit.
_SIZE_LIMIT = 2**30
# Two passes in a row measure longer than the sum of their models.
_APART_FACTOR, _APART_US = 1.03, 0.3
# A route that pads narrow groups may want many times the memory of the tensors themselves.
_MODEST_BYTES, _MODEST_MULTIPLE = 2**28, 6


def problem_of(kind: str, geometry: Geometry, call: Call) -> tuple[Any, ...]:
    """The fields of a `Problem`."""
    return kind, geometry, *_switches(call.y.dtype), *_placement(call)


def _switches(dtype: torch.dtype) -> tuple[torch.dtype, bool, bool]:
    return (
        dtype,
        dtype is torch.float32 and torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32",
        torch._C._get_deterministic_algorithms() or torch._C._get_cudnn_deterministic(),
    )


def _placement(call: Call) -> tuple[Any, ...]:
    x, weight, y, bias, residual, kept, activation, x_grad, weight_grad = call
    tensors = x, weight, y, residual, x_grad, weight_grad
    return (
        *[None if tensor is None else formats_of(tensor) for tensor in tensors],
        () if weight is None else weight.stride(),
        bias is not None,
        activation is not None,
        kept is not None,
    )


class Pass:
    """Plans and runs calls that differ in nothing but their tensors' addresses.

    `algorithm` must be able to run the pass; `preferred` runs it if it can.
    """

    def __init__(
        self,
        device: int,
        kind: str,
        geometry: Geometry,
        algorithm: str | None,
        preferred: str | None,
    ) -> None:
        self._question = device, algorithm, preferred, kind, geometry
        self._when_aligned: tuple[Any, ...] = ()

    def run(self, call: Call) -> None:
        addresses = call.y.data_ptr()
        for tensor in (call.x, call.weight, call.residual):
            if tensor is not None:
                addresses |= tensor.data_ptr()
        if addresses % PACK_BYTES:
            placement = _placement(call)
        else:
            placement = self._when_aligned = self._when_aligned or _placement(call)
        plan = planner(*self._question, *_switches(call.y.dtype), *placement)
        plan.config.run(self._question[0], call)


class Apart(NamedTuple):
    """Runs the two gradients one after the other, each by its own plan."""

    of_input: Problem
    of_weight: Problem
    preferred: str | None

    def run(self, device: int, call: Call) -> None:
        x, weight, y, bias, _, _, _, x_grad, weight_grad = call
        first = planner(device, None, self.preferred, *self.of_input)
        first.config.run(device, Call(None, weight, y, x_grad=x_grad))
        second = planner(device, None, self.preferred, *self.of_weight)
        second.config.run(device, Call(x, None, y, bias, weight_grad=weight_grad))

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
        time = _APART_US + _APART_FACTOR * sum(_best_time(card, each) for each in passes)
        apart = Apart(*passes, preferred)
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
    return sorted(_without_wasteful(problem, offers), key=attrgetter("microseconds"))


def _without_wasteful(problem: Problem, offers: list[Offer]) -> list[Offer]:
    """Drops the plans with a huge workspace, if one of our own does without."""
    g = problem.geometry
    own_bytes = (g.x_elements + g.y_elements + g.weight_elements) * problem.dtype.itemsize
    most = max(_MODEST_BYTES, _MODEST_MULTIPLE * own_bytes)
    modest = [each for each in offers if each.plan.on_request or each.plan.workspace_bytes <= most]
    # The two gradients can always run apart.
    has_own = problem.kind == GRADIENTS or any(not (p.vendor or p.on_request) for _, p in modest)
    return modest if has_own else offers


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
