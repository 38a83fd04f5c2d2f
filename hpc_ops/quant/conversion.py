"""The ops that quantize and dequantize."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hpc_ops.quant import launches, reference
from hpc_ops.quant.formats import (
    STORED_AS,
    check_block,
    check_stored,
    column_count,
    row_count,
    scale_shape,
    stored_width,
)
from hpc_ops.quant.reference import Parts
from hpc_ops.runtime.errors import bad_argument, check_choice, check_dtype, check_shape
from hpc_ops.runtime.op import Gradient, Op
from hpc_ops.runtime.prepared import Kernel, PreparedOp

# The data; and the scales and zero points, unless they were given.
Outputs = tuple[Tensor, Tensor | None, Tensor | None]


def check_request(
    op: str,
    x: Tensor,
    scale: Tensor | None,
    zero_point: Tensor | None,
    dtype: torch.dtype,
    block: Sequence[int],
    symmetric: bool,
) -> None:
    if not x.dim() or x.dtype.itemsize == 1 or not x.is_floating_point():
        got = f"{x.dtype} of shape {list(x.shape)}"
        raise bad_argument(op, "x", "hold floats of 16 bits or more, in 1 or more dimensions", got)
    check_choice(op, "format", dtype, STORED_AS)
    check_block(op, "granularity", block)
    if not symmetric and dtype.is_floating_point:
        raise bad_argument(op, "symmetric", "be True for an FP8 format", False, ValueError)
    if (zero_point is not None) != (scale is not None and not symmetric):
        expected = "be given if and only if `scale` is, with symmetric=False"
        got = "None" if zero_point is None else "a value"
        raise bad_argument(op, "zero_point", expected, got, ValueError)
    if scale is not None:
        shape = scale_shape(row_count(x), x.shape[-1], block)
        check_dtype(op, "scale", scale, torch.float32)
        check_shape(op, "scale", scale, shape)
        if zero_point is not None:
            check_dtype(op, "zero_point", zero_point, torch.int8)
            check_shape(op, "zero_point", zero_point, shape)


def empty_data(x: Tensor, dtype: torch.dtype) -> Tensor:
    *rows, columns = x.shape
    return x.new_empty(*rows, stored_width(dtype, columns), dtype=dtype)


def empty_scales(x: Tensor, block: Sequence[int], symmetric: bool) -> tuple[Tensor, Tensor | None]:
    shape = scale_shape(row_count(x), x.shape[-1], block)
    scale = x.new_empty(*shape, dtype=torch.float32)
    return scale, None if symmetric else x.new_empty(*shape, dtype=torch.int8)


def empty_parts(x: Tensor, dtype: torch.dtype, block: Sequence[int], symmetric: bool) -> Parts:
    return empty_data(x, dtype), *empty_scales(x, block, symmetric)


def quantized_outputs(op: str, x: Tensor, scale: Tensor | None, *request: Any) -> Outputs:
    check_request(op, x, scale, *request)
    _, dtype, block, symmetric = request
    if scale is None:
        return empty_parts(x, dtype, block, symmetric)
    return empty_data(x, dtype), None, None


def quantized_by_reference(x: Tensor, scale: Tensor | None, *request: Any) -> Outputs:
    parts = reference.quantize(x, scale, *request)
    return parts if scale is None else (parts[0], None, None)


def parts_among(outputs: Any, scale: Tensor | None, zero_point: Tensor | None) -> Parts:
    if scale is None:
        return outputs
    return outputs[0], scale.contiguous(), None if zero_point is None else zero_point.contiguous()


def _prepare(outputs: Outputs, x: Tensor, scale: Tensor | None, *asked: Any) -> Kernel:
    zero_point, dtype, block, _ = asked
    run = launches.quantizer(
        x, parts_among(outputs, scale, zero_point), block, dtype, scale is None
    )
    return lambda outputs, args: run(args[0], parts_among(outputs, args[1], args[2]))


REQUEST = "Tensor? scale, Tensor? zero_point, ScalarType storage, int[2] block, bool symmetric"

quantize_op = PreparedOp(
    f"quantize(Tensor x, {REQUEST}) -> (Tensor, Tensor?, Tensor?)",
    outputs=lambda *args: quantized_outputs("quant.quantize", *args),
    prepare=_prepare,
    reference=quantized_by_reference,
)


def _both_outputs(x: Tensor, dtype: torch.dtype, block: Sequence[int]) -> tuple[Tensor, ...]:
    name = "quant.quantize_with_transpose"
    check_request(name, x, None, None, dtype, block, True)
    if x.dim() != 2:
        raise bad_argument(name, "x", "be a matrix", f"shape {list(x.shape)}")
    return *empty_parts(x, dtype, block, True)[:2], *empty_parts(x.mT, dtype, block, True)[:2]


def _both(outputs: tuple[Tensor, ...], x: Tensor, dtype: torch.dtype, block: Sequence[int]) -> None:
    data, scale, turned_data, turned_scale = outputs
    launches.quantize_both(x, (data, scale, None), (turned_data, turned_scale, None), block, dtype)


def _both_reference(x: Tensor, dtype: torch.dtype, block: Sequence[int]) -> tuple[Tensor, ...]:
    straight, turned = (reference.quantize(t, None, None, dtype, block, True) for t in (x, x.mT))
    return *straight[:2], *turned[:2]


quantize_both_op = Op(
    "quantize_with_transpose(Tensor x, ScalarType storage, int[2] block) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    outputs=_both_outputs,
    kernel=_both,
    reference=_both_reference,
)


def _dequantized_outputs(
    data: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    block: Sequence[int],
    padding: int,
    dtype: torch.dtype,
) -> Tensor:
    columns = column_count(data, padding) if data.dim() else 0
    check_stored("quant.dequantize", "tensor", data, scale, zero_point, block, columns)
    if dtype.itemsize == 1 or not dtype.is_floating_point:
        raise bad_argument("quant.dequantize", "dtype", "be a float of 16 bits or more", dtype)
    return data.new_empty(*data.shape[:-1], columns, dtype=dtype)


dequantize_op = Op(
    "dequantize(Tensor data, Tensor scale, Tensor? zero_point, int[2] block, int padding, "
    "ScalarType dtype) -> Tensor",
    outputs=_dequantized_outputs,
    kernel=lambda out, *args: launches.dequantize(out, *args[:4]),
    reference=lambda data, scale, zero_point, block, padding, dtype: reference.dequantize(
        data, scale, zero_point, block, column_count(data, padding), dtype
    ),
)


def _faked_outputs(x: Tensor, *request: Any) -> Tensor:
    check_request("quant.fake_quantize", x, *request)
    return x.new_empty(*x.shape)


def _fake(
    out: Tensor,
    x: Tensor,
    scale: Tensor | None,
    zero_point: Tensor | None,
    dtype: torch.dtype,
    block: Sequence[int],
    symmetric: bool,
) -> None:
    found = empty_scales(x, block, symmetric) if scale is None else ()
    parts = parts_among((out, *found), scale, zero_point)
    launches.quantize(x, parts, block, dtype, measures=scale is None)


def _save_faked(ctx: Any, inputs: Any, _: Tensor) -> None:
    x, scale, zero_point, ctx.storage, ctx.block, _ = inputs
    ctx.save_for_backward(None if scale is None else x, scale, zero_point)


def _through_faked(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    x, scale, zero_point = ctx.saved_tensors
    return reference.where_unsaturated(grad, x, scale, zero_point, ctx.storage, ctx.block), *[
        None
    ] * 5


fake_quantize_op = Op(
    f"fake_quantize(Tensor x, {REQUEST}) -> Tensor",
    outputs=_faked_outputs,
    kernel=_fake,
    reference=reference.fake_quantize,
    gradient=Gradient(_save_faked, _through_faked),
)
