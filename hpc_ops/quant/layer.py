"""`quant.linear`: its arguments, mapped onto the product op."""

from typing import Any

import torch
from torch import Tensor

from hpc_ops.quant.formats import (
    EIGHT_BIT_DTYPES,
    INT8,
    PER_TENSOR,
    Granularity,
    block_of,
    column_count,
    format_named,
)
from hpc_ops.quant.functions import check_quantized, given_scale
from hpc_ops.quant.product import NAME, product
from hpc_ops.quant.routes import eight, weights
from hpc_ops.quant.tensor import QuantizedTensor
from hpc_ops.runtime.activations import activation_named
from hpc_ops.runtime.errors import bad_argument
from hpc_ops.runtime.holders import planned_among, run
from hpc_ops.runtime.routing import FLOAT_DTYPES, lowered


@planned_among("dequantize", *eight.ALGORITHMS, *weights.ALGORITHMS)
def linear(
    input: Tensor | QuantizedTensor,
    weight: QuantizedTensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    out_scale: Tensor | float | None = None,
    input_format: str | None = None,
    input_granularity: Granularity = "row",
    algorithm: str | None = None,
) -> Any:
    """`activation(input @ weight.T + bias)`, as a tensor of the input's float dtype or `out_dtype`.

    A float input stays as it is, unless `input_format` has it quantized first; either way it gets
    a gradient, as the bias does. With `out_scale` the result is a `QuantizedTensor` at that scale,
    of `out_dtype` or else of the weight's 8-bit format.
    """
    check_quantized(NAME, "weight", weight)
    x_scale = x_zero_point = storage = None
    if isinstance(input, QuantizedTensor):
        x, x_scale, x_zero_point, x_block = input.data, input.scale, input.zero_point, input.block
        dtype = input.dtype
        if column_count(x, input.padding) != column_count(weight.data, weight.padding):
            expected = f"end in size {weight.shape[-1]}, since `weight` has shape {[*weight.shape]}"
            raise bad_argument(NAME, "input", expected, f"shape {[*input.shape]}")
    elif isinstance(input, Tensor):
        (x,), x_block = lowered(input), PER_TENSOR
        dtype = x.dtype
    else:
        raise bad_argument(NAME, "input", "be a tensor", type(input).__name__, TypeError)
    if input_format is not None:
        storage = format_named(NAME, input_format, "input_format").dtype
        x_block = block_of(NAME, input_granularity, "input_granularity")
    given_dtype = dtype
    if out_scale is not None:
        out_scale = given_scale(NAME, "out_scale", out_scale, (1, 1), x)
        stored = weight.data.dtype
        out_dtype = out_dtype or (stored if stored in EIGHT_BIT_DTYPES else INT8.dtype)
    elif out_dtype is None:
        out_dtype = dtype
    elif out_dtype not in EIGHT_BIT_DTYPES:
        dtype = out_dtype
    if bias is not None and bias.dtype != dtype and bias.is_floating_point():
        bias = bias.to(dtype)

    afterwards = None
    trains = x.requires_grad or (bias is not None and bias.requires_grad)
    if activation is not None and trains and out_scale is None and torch.is_grad_enabled():
        # Its gradient needs what it was applied to.
        afterwards, activation = activation_named(NAME, activation).stock, None
    out = run(
        NAME,
        product,
        dtype if given_dtype in FLOAT_DTYPES else given_dtype,
        *(x, x_scale, x_zero_point, weight.data, weight.scale, weight.zero_point, bias, out_scale),
        *(x_block, weight.block, weight.padding, storage, activation, dtype, out_dtype, algorithm),
    )
    if out_scale is not None:
        return QuantizedTensor(out, out_scale, None, PER_TENSOR, dtype)
    return out if afterwards is None else afterwards(out)
