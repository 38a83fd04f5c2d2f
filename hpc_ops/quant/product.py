"""The op behind `quant.linear`: activation(input @ weight.T + bias), on a quantized weight.

The input comes as floats, as the parts of a quantized tensor, or as floats that the op quantizes
to `input_storage`. Gradients reach a float input, straight through that rounding, and the bias.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from hpc_ops.gemm.epilogue_gradient import epilogue_gradient
from hpc_ops.gemm.product import product as dense_product
from hpc_ops.quant import launches, reference
from hpc_ops.quant.conversion import dequantize_op, empty_parts
from hpc_ops.quant.formats import (
    EIGHT_BIT_DTYPES,
    PER_TENSOR,
    STORED_AS,
    Block,
    check_block,
    check_stored,
    column_count,
    row_count,
)
from hpc_ops.quant.planning import planner
from hpc_ops.quant.problem import Product, Stored
from hpc_ops.runtime.activations import ACTIVATIONS, activation_named
from hpc_ops.runtime.allocation import empty
from hpc_ops.runtime.errors import bad_argument, check_choice, check_dtype, check_shape
from hpc_ops.runtime.layout import PACK_BYTES, as_rows
from hpc_ops.runtime.op import Gradient
from hpc_ops.runtime.prepared import Kernel, PreparedOp
from hpc_ops.runtime.routing import FLOAT_DTYPES

NAME = "quant.linear"


def _outputs(
    x: Tensor,
    x_scale: Tensor | None,
    x_zero_point: Tensor | None,
    weight: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    bias: Tensor | None,
    out_scale: Tensor | None,
    x_block: Sequence[int],
    block: Sequence[int],
    padding: int,
    input_storage: torch.dtype | None,
    activation: str | None,
    dtype: torch.dtype,
    out_dtype: torch.dtype,
    algorithm: str | None,
) -> Tensor:
    if weight.dim() != 2:
        raise bad_argument(NAME, "weight", "be a matrix", f"{weight.dim()} dimensions")
    n, k = weight.shape[0], column_count(weight, padding)
    check_stored(NAME, "weight", weight, scale, zero_point, block, k)
    shape = [*x.shape]
    if x_scale is not None:
        check_stored(NAME, "input", x, x_scale, x_zero_point, x_block, k)
    elif not shape or shape[-1] != k:
        expected = f"end in size {k}, since `weight` has shape {[n, k]}"
        raise bad_argument(NAME, "input", expected, f"shape {shape}")
    elif x.dtype.itemsize == 1 or not x.is_floating_point() or x_zero_point is not None:
        raise bad_argument(NAME, "input", "be a float tensor or a QuantizedTensor", x.dtype)
    elif dtype != x.dtype and dtype != torch.float32 and input_storage is None:
        raise bad_argument(NAME, "out_dtype", f"be {x.dtype}, torch.float32 or 8-bit", dtype)
    if input_storage is not None:
        if x_scale is not None:
            raise bad_argument(NAME, "input_format", "be None for a quantized input", input_storage)
        check_choice(NAME, "input_format", input_storage, STORED_AS)
        check_block(NAME, "input_granularity", x_block)
    if dtype.itemsize == 1 or not dtype.is_floating_point:
        raise bad_argument(NAME, "out_dtype", "be a float or an 8-bit dtype", dtype)
    if out_dtype != dtype or out_scale is not None:
        _check_output_scale(out_scale, out_dtype)
    if bias is not None:
        check_dtype(NAME, "bias", bias, dtype)
        check_shape(NAME, "bias", bias, (n,))
    if activation is not None:
        activation_named(NAME, activation)
    shape[-1] = n
    return x.new_empty(*shape, dtype=out_dtype)


def _check_output_scale(out_scale: Tensor | None, out_dtype: torch.dtype) -> None:
    if out_dtype not in EIGHT_BIT_DTYPES:
        raise bad_argument(
            NAME, "out_dtype", "be int8 or a float8, to go with `out_scale`", out_dtype
        )
    if out_scale is None:
        raise bad_argument(NAME, "out_scale", f"be given for an output of {out_dtype}", None)
    check_dtype(NAME, "out_scale", out_scale, torch.float32)
    check_shape(NAME, "out_scale", out_scale, (1, 1))


def _prepare(out: Tensor, *args: Any) -> Kernel:
    x, x_scale, _, weight, _, _, bias, _, x_block, block, padding, storage, *rest = args
    activation, dtype, out_dtype, algorithm = rest
    check_choice(NAME, "out_dtype", dtype, FLOAT_DTYPES)
    if x_scale is None:
        check_dtype(NAME, "input", x, *FLOAT_DTYPES)
    device, n, k = x.get_device(), weight.shape[0], column_count(weight, padding)
    if out.numel() == 0 or k == 0:
        return _without_sums
    size, epilogue = (
        (row_count(x), n, k),
        (dtype, out_dtype, bias is not None, activation is not None),
    )
    x_block, block = tuple(x_block), tuple(block)
    if storage is not None:
        parts = empty_parts(x, storage, x_block, True)
        quantize = launches.quantizer(x, parts, x_block, storage)
        codes, scales = ((device, tuple(t.shape), t.stride(), t.dtype) for t in parts[:2])

    def kernel(out: Tensor, args: tuple[Any, ...]) -> None:
        bias = args[6] if args[6] is None else args[6].contiguous()
        parts: Any = args[:3] if storage is None else (empty(*codes), empty(*scales), None)
        x_stored, x_factor = _factor(parts, x_block)
        stored, factor = _factor(args[3:6], block)
        plan = planner(device, algorithm, *size, x_factor, factor, *epilogue)
        if storage is not None:
            quantize(args[0], parts)
        plan.config.run(device, Product(out, x_stored, stored, bias, activation, args[7]))

    return kernel


def _without_sums(out: Tensor, args: tuple[Any, ...]) -> None:
    bias, out_scale, activation = args[6], args[7], args[12]
    total = out.new_zeros(out.shape[-1], dtype=torch.float32) if bias is None else bias.detach()
    out.copy_(_finished(total.float(), activation, out_scale, out.dtype))


def _factor(parts: tuple[Any, ...], block: Block) -> tuple[Stored, tuple[Any, ...]]:
    data: Any
    data, scale, zero_point = parts
    data, stride = as_rows(data, 1, data.shape[-1])
    if scale is not None:
        scale = scale.contiguous()
    if zero_point is not None:
        zero_point = zero_point.contiguous()
    factor = data.dtype, stride, data.data_ptr() % PACK_BYTES == 0, block, zero_point is not None
    return Stored(data, scale, zero_point), factor


def _finished(
    total: Tensor, activation: str | None, out_scale: Tensor | None, out_dtype: torch.dtype
) -> Tensor:
    total = ACTIVATIONS[activation].stock(total)
    if out_scale is None:
        return total.to(out_dtype)
    return reference.quantize(total, out_scale, None, out_dtype, PER_TENSOR, True)[0]


def _reference(
    x: Tensor,
    x_scale: Tensor | None,
    x_zero_point: Tensor | None,
    weight: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    bias: Tensor | None,
    out_scale: Tensor | None,
    x_block: Sequence[int],
    block: Sequence[int],
    padding: int,
    input_storage: torch.dtype | None,
    activation: str | None,
    dtype: torch.dtype,
    out_dtype: torch.dtype,
    algorithm: str | None,
) -> Tensor:
    k, wide = column_count(weight, padding), torch.promote_types(dtype, torch.float32)
    if x_scale is not None:
        x = reference.dequantize(x, x_scale, x_zero_point, x_block, k, wide)
    elif input_storage is not None:
        parts = reference.quantize(x, None, None, input_storage, x_block, True)
        x = reference.dequantize(*parts, x_block, k, wide) + (x - x.detach())
    values = reference.dequantize(weight, scale.detach(), zero_point, block, k, wide)
    with reference.without_autocast(x):
        total = x.to(wide) @ values.mT
        return _finished(total if bias is None else total + bias, activation, out_scale, out_dtype)


def _save(ctx: Any, inputs: Any, out: Tensor) -> None:
    ctx.options, ctx.input_dtype, activation = inputs[8:], inputs[0].dtype, inputs[12]
    if inputs[7] is not None:
        ctx.mark_non_differentiable(out)
    elif activation is None:
        ctx.save_for_backward(None, None, None, *inputs[3:6], None)
    else:
        # A program exported without grad is being trained: backward redoes the product.
        ctx.save_for_backward(*inputs[:7])


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    saved = ctx.saved_tensors
    x_block, block, padding, input_storage, activation, dtype, *_ = ctx.options
    needs_x, needs_bias = ctx.needs_input_grad[0], ctx.needs_input_grad[6]
    x_grad = bias_grad = redone = None
    if activation is not None:
        applied = None if ACTIVATIONS[activation].saves_input else activation
        options = x_block, block, padding, input_storage, applied, dtype, dtype, None
        redone = product.in_backward(*saved, None, *options)
    if needs_bias or activation is not None:
        through, bias_grad = epilogue_gradient.in_backward(grad, redone, activation, needs_bias)
        grad = grad if through is None else through
    if needs_x:
        weight = dequantize_op.in_backward(*saved[3:6], block, padding, ctx.input_dtype)
        plain = None, None, 1.0, 1.0, None, False, None, None
        x_grad, _ = dense_product.in_backward(grad.to(weight.dtype), weight.mT, *plain)
    return x_grad, *[None] * 5, bias_grad, *[None] * 9


product = PreparedOp(
    "quant_linear(Tensor input, Tensor? input_scale, Tensor? input_zero_point, Tensor weight, "
    "Tensor scale, Tensor? zero_point, Tensor? bias, Tensor? out_scale, int[2] input_block, "
    "int[2] block, int padding, ScalarType? input_storage, str? activation, ScalarType dtype, "
    "ScalarType out_dtype, str? algorithm) -> Tensor",
    outputs=_outputs,
    prepare=_prepare,
    reference=_reference,
    gradient=Gradient(_save, _backward),
)


@register_flop_formula(torch.ops.hpc_ops.quant_linear, get_raw=True)
def _flops(x: Tensor, *args: Any, **_: Any) -> int:
    weight, padding = args[2], args[9]
    return 2 * row_count(x) * weight.shape[0] * column_count(weight, padding)
