"""What a route is told about a product, when it plans and when it runs."""

from typing import NamedTuple

import torch
from torch import Tensor

from hpc_ops.runtime.plans import Plan

# A tensor's shape, its strides, and whether it starts on a 16-byte boundary.
Placement = tuple[tuple[int, ...], tuple[int, ...], bool]


class Size(NamedTuple):
    batch: int
    m: int
    n: int
    k: int


class Problem(NamedTuple):
    """No side is zero. The factors have `dtype`; the bias and the residual have `out_dtype`."""

    size: Size
    x: Placement
    weight: Placement
    residual: Placement | None
    dtype: torch.dtype
    out_dtype: torch.dtype
    # Whether torch's switches allow fp32 factors to be rounded to TF32.
    tf32: bool
    biased: bool
    activated: bool


class Product(NamedTuple):
    """out = activation(kept = alpha * x @ weight.mT + bias + beta * residual)."""

    out: Tensor
    kept: Tensor | None
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    residual: Tensor | None
    alpha: float
    beta: float
    activation: str | None


class Offer(NamedTuple):
    """`plan.config.run(device, product)` computes the product."""

    # The likely device time on an H100, with every launch and copy that the plan makes.
    microseconds: float
    plan: Plan
