"""What a route is told about one pass of a convolution, when it plans and when it runs.

Every pass has the same three tensors: `x` [N, C, H, W], `weight` [K, C / groups, R, S] and `y`
[N, K, P, Q]. In the backward passes `y` is the incoming gradient.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hpc_ops.conv.formats import NCHW, NHWC, dense_strides
from hpc_ops.conv.geometry import Geometry
from hpc_ops.runtime.plans import Plan

# y = activation(kept = convolution(x, weight) + bias + residual).
FORWARD = "forward"
# x_grad from y and weight.
INPUT_GRADIENT = "input_gradient"
# weight_grad from y and x; and into `bias`, if there is one, y's sum for each channel.
WEIGHT_GRADIENT = "weight_gradient"
# Both, for a route that saves a read of y that way. Otherwise the two are planned apart.
GRADIENTS = "gradients"


class Problem(NamedTuple):
    """No size is zero, and all tensors have `dtype`.

    Each field of the geometry, its pixels and its weight's elements are under 2^30, but an image
    tensor may have more than 2^31 elements.
    """

    kind: str
    geometry: Geometry
    dtype: torch.dtype
    # Whether torch's switches allow fp32 factors to be rounded to TF32.
    tf32: bool
    # Whether the result must repeat bit for bit.
    deterministic: bool
    # The formats (formats.py) of each tensor of the `Call`; None for one that the pass lacks.
    x: int | None
    weight: int | None
    y: int
    residual: int | None
    x_grad: int | None
    weight_grad: int | None
    # Of `weight`; empty without it.
    weight_strides: tuple[int, ...]
    biased: bool
    activated: bool
    # Whether `kept` is wanted.
    keeps: bool

    @property
    def precision(self) -> str:
        return "half" if self.dtype.itemsize == 2 else "tf32" if self.tf32 else "fp32"

    @property
    def weight_grad_strides(self) -> tuple[int, ...]:
        """A result is always dense."""
        return dense_strides(self.geometry.weight_shape, NHWC if self.weight_grad == NHWC else NCHW)


class Call(NamedTuple):
    """The tensors of a pass. `bias` is dense and aligned to 16 bytes; `kept` is laid out as `y`."""

    x: Tensor | None
    weight: Tensor | None
    y: Tensor
    bias: Tensor | None = None
    residual: Tensor | None = None
    kept: Tensor | None = None
    activation: str | None = None
    x_grad: Tensor | None = None
    weight_grad: Tensor | None = None


class Offer(NamedTuple):
    """`plan.config.run(device, call)` computes the pass. `staging.offer` makes these."""

    # The likely device time on an H100, with every launch and copy that the plan makes.
    microseconds: float
    plan: Plan
