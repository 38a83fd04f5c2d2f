"""Starts the kernels of csrc/quant/convert, on tensors that have been checked."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hpc_ops.quant import cuts
from hpc_ops.quant.formats import INT4, PER_ROW, PER_TENSOR, SIZE_LIMIT, STORED_AS, row_count
from hpc_ops.quant.reference import LEAST_SCALE
from hpc_ops.runtime.errors import bad_argument, check_dtype
from hpc_ops.runtime.layout import DTYPE_CODES, as_rows
from hpc_ops.runtime.library import launch

# The data, the scales and the zero points, all contiguous.
Target = tuple[Tensor, Any, Tensor | None]

# In the order of `Source` in csrc/quant/convert/convert.h.
PLAIN, RMS_NORM, SWIGLU = range(3)
_NO_TARGET = (None, None, None, 0, 1, 1, 1, 0, False), None
_NO_ROWS = None, 0


def quantize(
    x: Tensor, target: Target, block: Sequence[int], dtype: torch.dtype, measures: bool = True
) -> None:
    """Fills the target: its scales too if it `measures`. Data of a wide dtype gets dequantized."""
    rows, columns = _matrix_shape("quant.quantize", x)
    if not (rows and columns):
        return _fill_empty(target, dtype, measures)
    device, block, data = x.get_device(), (block[0], block[1]), target[0]
    is_dense = x.is_contiguous()
    turns = not is_dense and x.dim() == 2 and x.stride(0) == 1 and rows > 1 and data.itemsize == 1
    is_flat = block == PER_TENSOR and is_dense and dtype != INT4.dtype
    if is_flat and cuts.fits_rows(rows * columns, x.itemsize, PER_ROW, measures):
        rows, columns, block = 1, rows * columns, PER_ROW
    plan = cuts.planner(device, None, rows, columns, x.itemsize, block, measures, turns)
    coded = _coded(target, data.shape[-1], rows, columns, block, dtype)
    if plan.config is not None:
        source = as_rows(x, 1, columns), _NO_ROWS, None, None, 0.0, PLAIN
        return _launch_rows(x, source, coded, rows, columns, plan.config, measures)
    tiled = coded, _ranges(target) if plan.workspace_bytes else None
    if turns:
        return _launch_tiles(x.mT, columns, rows, _NO_TARGET, tiled, measures)
    return _launch_tiles(x, rows, columns, tiled, _NO_TARGET, measures)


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
            _coded(target, target[0].shape[-1], *shape, block, dtype),
            _ranges(target) if twice else None,
        )
        for target, shape in ((straight, (rows, columns)), (turned, (columns, rows)))
    )
    return _launch_tiles(x, rows, columns, first, second, True)


def quantize_computed(
    operands: tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, float, int],
    target: Target,
    block: Sequence[int],
    measures: bool,
) -> None:
    """Quantizes a norm or a gate of (x, other, weight, total, eps, kind), where `fits_rows`."""
    x, other, *rest = operands
    rows, columns = _matrix_shape("quant.quantize", x)
    data, block = target[0], (block[0], block[1])
    plan = cuts.planner(x.get_device(), None, rows, columns, x.itemsize, block, measures, False)
    source = as_rows(x, 1, columns), as_rows(other, 1, columns), *rest
    coded = _coded(target, data.shape[-1], rows, columns, block, data.dtype)
    _launch_rows(x, source, coded, rows, columns, plan.config, measures)


def dequantize(
    out: Tensor, data: Tensor, scale: Tensor, zero_point: Tensor | None, block: Sequence[int]
) -> None:
    rows, columns = _matrix_shape("quant.dequantize", out)
    if rows and columns:
        dense, stride = as_rows(data, 1, data.shape[-1])
        parts = dense, scale.contiguous(), None if zero_point is None else zero_point.contiguous()
        coded = _coded(parts, stride, rows, columns, block, data.dtype)
        launch("dequantize", out.get_device(), coded, out, rows, columns, DTYPE_CODES[out.dtype])


def _matrix_shape(op: str, x: Tensor) -> tuple[int, int]:
    if x.dtype not in DTYPE_CODES:
        check_dtype(op, "x", x, *DTYPE_CODES)
    rows, columns = row_count(x), x.shape[-1]
    if rows > SIZE_LIMIT or columns > SIZE_LIMIT:
        raise bad_argument(op, "x", "have under 2^31 rows and columns", [rows, columns])
    return rows, columns


def _coded(
    parts: Any, stride: int, rows: int, columns: int, block: Sequence[int], dtype: torch.dtype
) -> tuple[Any, ...]:
    """Fills a `Coded`."""
    sides = block[0] or rows, block[1] or columns
    restores = parts[0].itemsize > 1
    return *parts, stride, *sides, -(-columns // sides[1]), STORED_AS[dtype].code, restores


def _ranges(target: Target) -> Tensor:
    return target[1].new_empty(target[1].numel() * cuts.RANGE_BYTES, dtype=torch.uint8)


def _launch_rows(
    x: Tensor, source: Any, coded: Any, rows: int, columns: int, cut: cuts.RowCut, measures: bool
) -> None:
    dtype = DTYPE_CODES[x.dtype]
    launch("quantize_rows", x.get_device(), *source, coded, rows, columns, *cut, dtype, measures)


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
