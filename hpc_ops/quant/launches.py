"""Starts the kernels of csrc/quant/convert, on tensors that have been checked."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hpc_ops.quant import cuts
from hpc_ops.quant.formats import PER_ROW, SIZE_LIMIT, STORED_AS, row_count, stored_width
from hpc_ops.quant.reference import LEAST_SCALE
from hpc_ops.runtime.errors import bad_argument, check_dtype
from hpc_ops.runtime.layout import DTYPE_CODES, as_rows, ceil_div
from hpc_ops.runtime.library import launch

# The data, the scales and the zero points, all contiguous.
Target = tuple[Tensor, Any, Tensor | None]

# In the order of `Source` in csrc/quant/convert/convert.h.
PLAIN, RMS_NORM, SWIGLU = range(3)
_NO_TARGET = (None, None, None, 0, 1, 1, 1, 0, False), None
_NO_ROWS = None, 0


def quantizer(
    x: Tensor, target: Target, block: Sequence[int], dtype: torch.dtype, measures: bool = True
) -> Callable[[Tensor, Target], None]:
    """A function that fills such a target from such a tensor: its scales too, if it `measures`.

    Data of a wide dtype receives the dequantized values.
    """
    rows, columns = _matrix_shape("quant.quantize", x)
    if not (rows and columns):
        return lambda _, target: _fill_empty(target, dtype, measures)
    device, block, data = x.get_device(), (block[0], block[1]), target[0]
    stride, is_dense = data.shape[-1], x.is_contiguous()
    turns = not is_dense and x.dim() == 2 and x.stride(0) == 1 and rows > 1 and data.itemsize == 1
    if is_dense and (span := cuts.span_as_row(rows, columns, x.itemsize, block, dtype)):
        rows, columns, block = rows * columns // span, span, PER_ROW
        stride = stored_width(data.dtype, span)
    problem = rows, columns, x.itemsize, block, measures, turns
    layout, code = _layout(data, stride, rows, columns, block, dtype), DTYPE_CODES[x.dtype]

    def run(x: Tensor, target: Target) -> None:
        plan, coded = cuts.planner(device, None, *problem), (*target, *layout)
        if plan.config is not None:
            source = as_rows(x, 1, columns), _NO_ROWS, None, None, 0.0, PLAIN
            launch(
                "quantize_rows", device, *source, coded, rows, columns, *plan.config, code, measures
            )
            return
        tiled = coded, _ranges(target) if plan.workspace_bytes else None
        if turns:
            _launch_tiles(x.mT, columns, rows, _NO_TARGET, tiled, measures)
        else:
            _launch_tiles(x, rows, columns, tiled, _NO_TARGET, measures)

    return run


def quantize(
    x: Tensor, target: Target, block: Sequence[int], dtype: torch.dtype, measures: bool = True
) -> None:
    quantizer(x, target, block, dtype, measures)(x, target)


def quantize_both(
    x: Tensor, straight: Target, turned: Target, block: Sequence[int], dtype: torch.dtype
) -> None:
    """`turned` receives the transpose."""
    if x.stride(0) == 1 and not x.is_contiguous():
        x, straight, turned = x.mT, turned, straight
    rows, columns = _matrix_shape("quant.quantize_with_transpose", x)
    if not (rows and columns):
        _fill_empty(straight, dtype, True)
        return _fill_empty(turned, dtype, True)
    block = block[0], block[1]
    plan = cuts.planner(x.get_device(), None, rows, columns, x.itemsize, block, True, True)
    twice = plan.workspace_bytes or not cuts.takes_one_pass(columns, rows, block)
    first, second = (
        (
            (*target, *_layout(target[0], target[0].shape[-1], *shape, block, dtype)),
            _ranges(target) if twice else None,
        )
        for target, shape in ((straight, (rows, columns)), (turned, (columns, rows)))
    )
    return _launch_tiles(x, rows, columns, first, second, True)


def fused_quantizer(
    x: Tensor, data: Tensor, block: Sequence[int], measures: bool, source: int
) -> Callable[..., None] | None:
    """As `quantizer`, after a norm or a gate; or None where rows do not fit in registers."""
    rows, columns = _matrix_shape("quant.quantize", x)
    device, block, code = x.get_device(), (block[0], block[1]), DTYPE_CODES[x.dtype]
    if not (rows and columns and cuts.fits_rows(columns, x.itemsize, block, measures)):
        return None
    problem = rows, columns, x.itemsize, block, measures, False
    layout = _layout(data, data.shape[-1], rows, columns, block, data.dtype)

    def run(target: Target, x: Tensor, other: Tensor | None, *weight_total_and_eps: Any) -> None:
        cut = cuts.planner(device, None, *problem).config
        operands = as_rows(x, 1, columns), as_rows(other, 1, columns), *weight_total_and_eps, source
        launch(
            "quantize_rows",
            device,
            *operands,
            (*target, *layout),
            rows,
            columns,
            *cut,
            code,
            measures,
        )

    return run


def dequantize(
    out: Tensor, data: Tensor, scale: Tensor, zero_point: Tensor | None, block: Sequence[int]
) -> None:
    rows, columns = _matrix_shape("quant.dequantize", out)
    if rows and columns:
        dense, stride = as_rows(data, 1, data.shape[-1])
        parts = dense, scale.contiguous(), None if zero_point is None else zero_point.contiguous()
        coded = *parts, *_layout(data, stride, rows, columns, block, data.dtype)
        launch("dequantize", out.get_device(), coded, out, rows, columns, DTYPE_CODES[out.dtype])


def _matrix_shape(op: str, x: Tensor) -> tuple[int, int]:
    if x.dtype not in DTYPE_CODES:
        check_dtype(op, "x", x, *DTYPE_CODES)
    rows, columns = row_count(x), x.shape[-1]
    if rows > SIZE_LIMIT or columns > SIZE_LIMIT:
        raise bad_argument(op, "x", "have under 2^31 rows and columns", [rows, columns])
    return rows, columns


def _layout(
    data: Tensor, stride: int, rows: int, columns: int, block: Sequence[int], dtype: torch.dtype
) -> tuple[Any, ...]:
    """Fills a `Coded`, after its three tensors."""
    sides = block[0] or rows, block[1] or columns
    return stride, *sides, ceil_div(columns, sides[1]), STORED_AS[dtype].code, data.itemsize > 1


def _ranges(target: Target) -> Tensor:
    return target[1].new_empty(target[1].numel() * cuts.RANGE_BYTES, dtype=torch.uint8)


def _launch_tiles(
    x: Tensor, rows: int, columns: int, straight: Any, turned: Any, measures: bool
) -> None:
    fields = as_rows(x, 1, columns), straight, turned, rows, columns, DTYPE_CODES[x.dtype], measures
    launch("quantize_tiles", x.get_device(), *fields)


def _fill_empty(target: Target, dtype: torch.dtype, measures: bool) -> None:
    """A block without values has the scale of a block of zeros."""
    _, scale, zero_point = target
    if measures:
        scale.fill_(LEAST_SCALE)
        if zero_point is not None:
            zero_point.fill_(STORED_AS[dtype].lowest)
