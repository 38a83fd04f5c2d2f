"""`quantize` and its kin."""

from typing import Any

import torch
from torch import Tensor

from hpc_ops.quant.conversion import fake_quantize_op, quantize_both_op, quantize_op
from hpc_ops.quant.formats import (
    Block,
    Granularity,
    block_of,
    format_named,
    padding_of,
    row_count,
    scale_shape,
)
from hpc_ops.quant.tensor import QuantizedTensor
from hpc_ops.runtime.errors import bad_argument
from hpc_ops.runtime.holders import planned_among, run

# The scales and the zero points if they are given, the stored dtype, the block, and `symmetric`.
Request = tuple[Tensor | None, Tensor | None, torch.dtype, Block, bool]


@planned_among()
def quantize(
    x: Tensor,
    format: str = "int8",
    granularity: Granularity = "row",
    symmetric: bool = True,
    *,
    scale: Tensor | float | None = None,
    zero_point: Tensor | int | None = None,
) -> QuantizedTensor:
    """Rounds `x / scale` to nearest even, saturating. Like a cast to integers, it has no gradient.

    Without `scale`, each block's own range sets its scale and, unless `symmetric`, its zero point.
    """
    name = "quant.quantize"
    asked = request(name, x, format, granularity, symmetric, scale, zero_point)
    return held(run(name, quantize_op, x.dtype, x.detach(), *asked), x, asked)


def dequantize(tensor: QuantizedTensor, dtype: torch.dtype | None = None) -> Tensor:
    """The values, by default in the dtype that they were quantized from."""
    check_quantized("quant.dequantize", "tensor", tensor)
    return tensor.dequantize(dtype)


@planned_among()
def fake_quantize(
    x: Tensor,
    format: str = "int8",
    granularity: Granularity = "row",
    symmetric: bool = True,
    *,
    scale: Tensor | float | None = None,
    zero_point: Tensor | int | None = None,
) -> Tensor:
    """`quantize(...).dequantize()`, with a gradient that passes through unless `x` saturates."""
    name = "quant.fake_quantize"
    asked = request(name, x, format, granularity, symmetric, scale, zero_point)
    return run(name, fake_quantize_op, x.dtype, x, *asked)


@planned_among()
def quantize_with_transpose(
    x: Tensor, format: str = "fp8", granularity: Granularity = "row"
) -> tuple[QuantizedTensor, QuantizedTensor]:
    """`quantize(x, ...)` and `quantize(x.T, ...)` of a matrix, which share their reads."""
    name = "quant.quantize_with_transpose"
    asked = request(name, x, format, granularity, True, None, None)
    parts = run(name, quantize_both_op, x.dtype, x.detach(), *asked[2:4])
    return held((*parts[:2], None), x, asked), held((*parts[2:], None), x.mT, asked)


def request(
    op: str,
    x: Tensor,
    format: str,
    granularity: Granularity,
    symmetric: bool,
    scale: Tensor | float | None,
    zero_point: Tensor | int | None,
) -> Request:
    if not isinstance(x, Tensor):
        raise bad_argument(op, "x", "be a tensor", type(x).__name__, TypeError)
    kind, block = format_named(op, format), block_of(op, granularity)
    if scale is None and zero_point is None:
        return None, None, kind.dtype, block, symmetric
    shape = scale_shape(row_count(x), x.shape[-1] if x.dim() else 1, block)
    scales = None if scale is None else given_scale(op, "scale", scale, shape, x)
    if zero_point is None:
        return scales, None, kind.dtype, block, symmetric
    if isinstance(zero_point, Tensor):
        zero_points = _shaped(op, "zero_point", zero_point, shape, x)
    elif isinstance(zero_point, int) and kind.lowest <= zero_point <= kind.highest:
        zero_points = x.new_full(shape, zero_point, dtype=torch.int8)
    else:
        expected = f"be an int8 tensor, or an int from {kind.lowest} to {kind.highest}"
        raise bad_argument(op, "zero_point", expected, repr(zero_point), ValueError)
    return scales, zero_points, kind.dtype, block, False


def given_scale(
    op: str, argument: str, scale: Tensor | float, shape: tuple[int, int], like: Tensor
) -> Tensor:
    if isinstance(scale, Tensor):
        return _shaped(op, argument, scale.detach().float(), shape, like)
    limits = torch.finfo(torch.float32)
    if not limits.tiny <= scale <= limits.max:
        raise bad_argument(op, argument, "be positive and in fp32's range", scale, ValueError)
    return like.new_full(shape, scale, dtype=torch.float32)


def _shaped(op: str, argument: str, given: Tensor, shape: tuple[int, int], like: Tensor) -> Tensor:
    """One number for all blocks, or one for each, in their order."""
    if given.numel() == 1:
        return given.to(like.device).reshape(1, 1).expand(shape).contiguous()
    if given.numel() != shape[0] * shape[1] or not (1 in shape or given.shape[-1] == shape[1]):
        expected = f"hold one number, or {list(shape)} for this granularity"
        raise bad_argument(op, argument, expected, f"shape {list(given.shape)}")
    return given.to(like.device).reshape(shape)


def held(outputs: Any, x: Tensor, asked: Request) -> QuantizedTensor:
    """An op's data, scales and zero points, which stand for something shaped and typed as `x`."""
    scale, zero_point, dtype, block, _ = asked
    if scale is None:
        scale, zero_point = outputs[1], outputs[2]
    padding = padding_of(dtype, x.shape[-1])
    return QuantizedTensor(outputs[0], scale, zero_point, block, x.dtype, padding)


def check_quantized(op: str, argument: str, value: object) -> None:
    if not isinstance(value, QuantizedTensor):
        expected = "be a QuantizedTensor, from quant.quantize"
        raise bad_argument(op, argument, expected, type(value).__name__, TypeError)
