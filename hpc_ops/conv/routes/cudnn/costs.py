"""A model of cuDNN's time in microseconds, fitted to networks' layers and random ones on an H100.

Its times scatter by 2x, so the fit is for ranking: low where in doubt.
"""

from typing import NamedTuple

from hpc_ops.conv.formats import NCHW, NHWC
from hpc_ops.conv.problem import FORWARD, GRADIENTS, INPUT_GRADIENT, WEIGHT_GRADIENT, Problem
from hpc_ops.gemm.routes.concurrency import overlapped
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import PACK_BYTES, round_up

_PASSES = FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT


class Costs(NamedTuple):
    """Of one pass in one family of cuDNN's kernels."""

    launch: float
    # More for a long sum, which it walks or splits.
    long_sum: float
    # For 10^9 products, and for 10^6 bytes.
    products: float
    memory: float
    # The factor by which a stride slows its products.
    strided: float


class Layer(NamedTuple):
    """What the model needs to know of a pass."""

    family: str
    # From 0 for a short sum to 1 for a long one.
    length: float
    products: float
    megabytes: float
    is_strided: bool
    # Whether it converts its tensors to channels-last and back.
    converts: bool


# For each of the passes.
COSTS = {
    "pointwise": (
        Costs(2.79, 2.54, 2.35, 0.327, 1),
        Costs(2.76, 3.51, 2.95, 0.338, 1),
        Costs(2.65, 5.62, 2.38, 0.326, 1),
    ),
    "dense": (
        Costs(3.56, 8.64, 2.96, 0.18, 0.894),
        Costs(3.88, 8.58, 2.78, 0.419, 1.2),
        Costs(3.79, 9.36, 2.92, 0.17, 1),
    ),
    "padded": (
        Costs(2.17, 4.74, 10.8, 0.625, 0.899),
        Costs(2.62, 4.78, 11.9, 0.459, 1.63),
        Costs(4.17, 7.04, 15, 0.613, 0.493),
    ),
    "grouped": (
        Costs(5.33, 3.09, 6.03, 0.351, 0.909),
        Costs(5.18, 2.4, 4.23, 0.94, 1.88),
        Costs(3.83, 6.11, 35.8, 0.556, 0.565),
    ),
    "depthwise": (
        Costs(3.53, 3.61, 155, 0.287, 1.53),
        Costs(2.74, 3.52, 314, 0.39, 4.78),
        Costs(2.96, 10.3, 133, 0.453, 1.14),
    ),
    "planar": (
        Costs(3.17, 3.04, 587, 0.95, 0.837),
        Costs(3.25, 3.02, 905, 0.792, 4.04),
        Costs(2.96, 3.75, 1010, 0.9, 1.59),
    ),
    "fp32": (
        Costs(5, 9, 35, 0.5, 1),
        Costs(5, 9, 35, 0.5, 2),
        Costs(5, 9, 35, 0.5, 1),
    ),
}
_TF32_FACTOR, _CONVERSION, _CONVERTED_MEGABYTE, _SHARPNESS = 1.9, 2.09, 0.877, 2.51
# What our kernels fuse takes torch a launch each, and so much for a megabyte of the output.
_LAUNCH, _BIAS_ADDED, _BIAS_SUMMED, _RESIDUAL_ADDED, _ACTIVATED = 2.0, 1.3, 0.45, 1.0, 0.66
# Nothing was measured on other cards, so cuDNN gets the benefit of the doubt: it is taken to match
# our best portable tile, whose time is an H100's. A GeForce card's plain fp32 units reach half the
# rate of its tensor cores, which no split product can beat.
_PORTABLE_PRODUCTS = {"half": 3.6, "tf32": 7.2, "fp32": 7.2}
_HALF_LENGTH = 2000
_LEAST_TILE = 16


def layer_of(problem: Problem, kind: str) -> Layer:
    g, itemsize = problem.geometry, problem.dtype.itemsize
    is_planar = NHWC not in (problem.x, problem.weight, problem.y, problem.x_grad)
    is_planar &= NCHW in (problem.x, problem.y, problem.x_grad)
    channels, filters = g.group_channels, g.group_filters
    if channels == 1 and g.groups > 1:
        family = "planar" if is_planar else "depthwise"
    else:
        channels, filters = round_up(channels, _LEAST_TILE), round_up(filters, _LEAST_TILE)
        if problem.precision == "fp32":
            family, channels = "fp32", round_up(g.group_channels, 4)
        elif g.groups > 1:
            family = "grouped"
        elif (g.channels | g.filters) * itemsize % PACK_BYTES:
            family = "padded"
        else:
            family = "pointwise" if g.is_pointwise else "dense"
    depth = {FORWARD: g.group_channels * g.taps, INPUT_GRADIENT: g.group_filters * g.taps}
    length = depth.get(kind, g.out_pixels)
    return Layer(
        family,
        length / (length + _HALF_LENGTH),
        g.out_pixels * g.groups * channels * filters * g.taps / 1e9,
        (g.x_elements + g.y_elements + g.weight_elements) * itemsize / 1e6,
        g.stride_h * g.stride_w > 1,
        is_planar and family not in ("planar", "fp32") and not g.is_pointwise,
    )


def likely_time(card: Card, problem: Problem) -> float:
    kinds = _PASSES[1:] if problem.kind == GRADIENTS else (problem.kind,)
    time = sum(_pass_time(card, problem, kind) for kind in kinds)
    passes = [_BIAS_ADDED if problem.kind == FORWARD else _BIAS_SUMMED] * problem.biased
    passes += [_RESIDUAL_ADDED] * (problem.residual is not None) + [_ACTIVATED] * problem.activated
    megabytes = problem.geometry.y_elements * problem.dtype.itemsize / 1e6
    return time + sum(_LAUNCH + cost * megabytes for cost in passes)


def _pass_time(card: Card, problem: Problem, kind: str) -> float:
    layer = layer_of(problem, kind)
    costs = COSTS[layer.family][_PASSES.index(kind)]
    rate = costs.products * (costs.strided if layer.is_strided else 1)
    if layer.family not in ("depthwise", "planar"):
        rate *= _TF32_FACTOR if problem.tf32 else 1
        if not card.is_hopper and layer.family in ("pointwise", "dense", "fp32"):
            rate = _PORTABLE_PRODUCTS[problem.precision]
    work = overlapped(_SHARPNESS, rate * layer.products, costs.memory * layer.megabytes)
    converting = layer.converts * (_CONVERSION + _CONVERTED_MEGABYTE * layer.megabytes)
    return costs.launch + costs.long_sum * layer.length + work + converting
