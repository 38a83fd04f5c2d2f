"""A model of cuDNN's time in microseconds, fitted to networks' layers and random ones on an H100.

Its times scatter by 2x and more, so the fit is for ranking: low where in doubt.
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
    # The factors by which a stride, and 4-byte elements, slow its products.
    strided: float
    wide: float
    # More with channels first: once, and for 10^6 bytes.
    planar_launch: float
    planar_memory: float


class Layer(NamedTuple):
    """What the model needs to know of a pass."""

    family: str
    # From 0 for a short sum to 1 for a long one.
    length: float
    products: float
    megabytes: float
    is_strided: bool
    is_wide: bool
    is_planar: bool


# For each of the passes.
COSTS = {
    "1x1": (
        Costs(2.84, 3.93, 2.09, 0.315, 9.34, 3.28, 1.18, 0.0347),
        Costs(2.81, 4.65, 2.01, 0.33, 6.4, 5.23, 1.39, 0.024),
        Costs(2.8, 6.27, 2.23, 0.294, 7.67, 5.35, 2.47, 0.146),
    ),
    "dense": (
        Costs(3.65, 11.5, 2.75, 0.355, 0.875, 3.04, 2.23, 0.984),
        Costs(4.15, 11.7, 2.53, 0.452, 1.21, 2.34, 6.43, 1.15),
        Costs(3.73, 12.7, 2.73, 0.356, 0.893, 5.6, 5.81, 1.49),
    ),
    "unaligned": (
        Costs(2.62, 24.7, 7, 0.597, 2.93, 1.43, 6.36, 0.458),
        Costs(2.88, 5.57, 8.52, 0.608, 3.87, 1.57, 9.56, 0.547),
        Costs(4.49, 8.77, 10.5, 0.444, 2.79, 1.92, 6.35, 0.559),
    ),
    "few channels": (
        Costs(3.61, 35.4, 60.4, 0.596, 1.08, 0.927, 0.19, 0.0605),
        Costs(2.68, 16.9, 95.1, 1, 1.05, 1.22, 1.32, 0.038),
        Costs(3.12, 17.7, 43.6, 0.981, 0.852, 1.25, 0.107, 0.045),
    ),
    "grouped": (
        Costs(3.87, 2.58, 6.28, 0.538, 1.06, 7.4, 4, 0.8),
        Costs(5.95, 2.01, 6.5, 0.422, 0.973, 4.04, 5.66, 3.95),
        Costs(2.76, 12.3, 37.4, 0.363, 0.472, 2.39, 5.77, 0.803),
    ),
    "depthwise": (
        Costs(2.52, 216, 158, 0.309, 1.82, 0.508, 0, 0),
        Costs(2.02, 145, 271, 0.545, 5.23, 1.63, 0, 0),
        Costs(4.04, 12.6, 124, 0.424, 1.65, 1.05, 0, 0),
    ),
    "planar depthwise": (
        Costs(2.99, 3.72, 494, 0.815, 0.952, 1.1, 0, 0),
        Costs(3.12, 3.47, 713, 1.18, 5.25, 0.846, 0, 0),
        Costs(3.05, 3.78, 1400, 1.14, 1.05, 1.04, 0, 0),
    ),
    "fp32": (
        Costs(4.2, 68.3, 49.4, 0.323, 1.08, 1.23, 0.0762, 0.00814),
        Costs(5.97, 17, 56.2, 1.15, 0.801, 1.41, 0.0786, 0.00881),
        Costs(5.7, 23, 31.7, 0.751, 2.91, 0.792, 0.129, 0.0109),
    ),
}
# What our kernels fuse takes torch a launch each, and so much for a megabyte of the output.
_LAUNCH, _BIAS_ADDED, _BIAS_SUMMED, _RESIDUAL_ADDED, _ACTIVATED = 2.0, 1.0, 0.45, 1.0, 0.66
# Nothing was measured on other cards, so cuDNN gets the benefit of the doubt: it is taken to beat
# our best portable tile, whose time is an H100's. A GeForce card's plain fp32 units reach half the
# rate of its tensor cores, which no split product can beat.
_PORTABLE_PRODUCTS = {"half": 4.5, "tf32": 9.0, "fp32": 18.0}
_HALF_LENGTH, _SHARPNESS = 3000, 2.5
_LEAST_TILE = 16


def layer_of(problem: Problem, kind: str) -> Layer:
    g, itemsize = problem.geometry, problem.dtype.itemsize
    formats = problem.x, problem.weight, problem.y, problem.x_grad
    is_planar = NCHW in formats and NHWC not in formats
    channels, filters = g.group_channels, g.group_filters
    if channels == 1 and g.groups > 1:
        family = "planar depthwise" if is_planar else "depthwise"
    elif g.groups == 1 and min(channels, filters) < 8:
        family = "few channels"
    elif problem.precision == "fp32":
        family = "fp32"
    else:
        channels, filters = round_up(channels, _LEAST_TILE), round_up(filters, _LEAST_TILE)
        if g.groups > 1:
            family = "grouped"
        elif g.taps == 1 and is_planar:
            family = "1x1"
        elif (g.channels | g.filters) * itemsize % PACK_BYTES:
            family = "unaligned"
        else:
            family = "1x1" if g.is_pointwise else "dense"
    depth = {FORWARD: g.group_channels * g.taps, INPUT_GRADIENT: g.group_filters * g.taps}
    length = depth.get(kind, g.out_pixels)
    # A stride may skip pixels, whose gradient must still be written.
    seen = g.pixels if kind == INPUT_GRADIENT else min(g.pixels, g.out_pixels * g.taps)
    return Layer(
        family,
        length / (length + _HALF_LENGTH),
        g.out_pixels * g.groups * channels * filters * g.taps / 1e9,
        (seen * g.channels + g.y_elements + g.weight_elements) * itemsize / 1e6,
        g.stride_h * g.stride_w > 1,
        itemsize == 4,
        is_planar,
    )


def likely_time(card: Card, problem: Problem) -> float:
    kinds = _PASSES[1:] if problem.kind == GRADIENTS else (problem.kind,)
    time = sum(_pass_time(card, problem, kind) for kind in kinds)
    passes = [_BIAS_ADDED if problem.kind == FORWARD else _BIAS_SUMMED] * problem.biased
    passes += [_RESIDUAL_ADDED] * (problem.residual is not None) + [_ACTIVATED] * problem.activated
    megabytes = problem.geometry.y_elements * problem.dtype.itemsize / 1e6
    return time + sum(_LAUNCH + cost * megabytes for cost in passes)


def _pass_time(card: Card, problem: Problem, kind: str) -> float:
    family, length, products, megabytes, is_strided, is_wide, is_planar = layer_of(problem, kind)
    costs = COSTS[family][_PASSES.index(kind)]
    rate = costs.products * costs.strided**is_strided * costs.wide**is_wide
    if not card.is_hopper and family in ("1x1", "dense", "fp32"):
        rate = _PORTABLE_PRODUCTS[problem.precision]
    work = overlapped(_SHARPNESS, rate * products, costs.memory * megabytes)
    converting = is_planar * (costs.planar_launch + costs.planar_memory * megabytes)
    return costs.launch + costs.long_sum * length + work + converting
