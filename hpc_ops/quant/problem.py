"""What a route is told about a quantized product, when it plans and when it runs."""

from typing import NamedTuple

import torch
from torch import Tensor

from hpc_ops.gemm.problem import Offer
from hpc_ops.quant.formats import WHOLE, Block
from hpc_ops.runtime.layout import DTYPE_CODES

__all__ = ["WHOLE", "Block", "Factor", "Offer", "Problem", "Product", "Stored"]

# As `Type` in csrc/quant/output.h numbers them.
TYPE_CODES = {**DTYPE_CODES, torch.int8: 3, torch.float8_e4m3fn: 4, torch.float8_e5m2: 5}


class Factor(NamedTuple):
    """A matrix of dense rows: the input, [M, K], or the weight, [N, K]."""

    # int8, a float8, or uint8 for INT4 (see packing.py). The input alone may have a wider float.
    dtype: torch.dtype
    # Between rows, in elements of `dtype`. It may be any number, zero too.
    stride: int
    # Whether the first row starts on a 16-byte boundary.
    aligned: bool
    block: Block
    has_zero_points: bool


class Problem(NamedTuple):
    """No side is zero, and none is past 2^31 - 1024."""

    m: int
    n: int
    k: int
    x: Factor
    weight: Factor
    # Of the bias: bf16, fp16 or fp32. It is `out_dtype`, unless that has 8 bits.
    dtype: torch.dtype
    out_dtype: torch.dtype
    biased: bool
    activated: bool


class Stored(NamedTuple):
    """A factor's tensors. Its values are (data - zero_point) * scale."""

    # It may have any number of dimensions; `Factor` says where its rows lie.
    data: Tensor
    # fp32, contiguous, [blocks down, blocks across]; perhaps aligned to its element alone.
    scale: Tensor | None
    # int8, laid out as the scales are. INT4's codes are unsigned, and None there stands for 8.
    zero_point: Tensor | None


class Product(NamedTuple):
    """out = activation(x @ weight.T + bias), which `plan.config.run(device, product)` computes.

    An 8-bit `out` holds that over `out_scale`, rounded to nearest even and saturated.
    """

    # [..., N], contiguous and aligned.
    out: Tensor
    x: Stored
    weight: Stored
    # [N], contiguous; perhaps aligned to its element alone.
    bias: Tensor | None
    activation: str | None
    # One fp32 number, given if and only if `out` has 8 bits.
    out_scale: Tensor | None
