"""Quantization in stock torch. The kernels give the same bits."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hpc_ops.quant.formats import INT4, STORED_AS, Format, row_count, scale_shape
from hpc_ops.quant.packing import pack_int4, unpack_int4

# The smallest normal fp32 number, whose reciprocal is finite.
LEAST_SCALE = 2.0**-126

# The data, the scales and the zero points.
Parts = tuple[Tensor, Tensor, Tensor | None]


def quantize(
    x: Tensor,
    scale: Tensor | None,
    zero_point: Tensor | None,
    dtype: torch.dtype,
    block: Sequence[int],
    symmetric: bool,
) -> Parts:
    format, x = STORED_AS[dtype], x.detach().float()
    if scale is None:
        scale, zero_point = _found_scales(x, format, block, symmetric)
    codes = steps(x, scale.detach(), zero_point, format, block).clamp(format.lowest, format.highest)
    data = pack_int4(codes) if dtype == INT4.dtype else codes.to(dtype)
    return data.contiguous(), scale, zero_point


def steps(
    x: Tensor, scale: Tensor, zero_point: Tensor | None, format: Format, block: Sequence[int]
) -> Tensor:
    """The codes before they saturate. An integer format has none for NaN, and takes it for zero."""
    codes = x / spread(scale, block, x)
    if format.dtype.is_floating_point:
        return codes
    codes = codes.round().nan_to_num()
    return codes + (format.middle if zero_point is None else spread(zero_point, block, x))


def dequantize(
    data: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    block: Sequence[int],
    columns: int,
    dtype: torch.dtype,
) -> Tensor:
    codes = unpack_int4(data, columns) if data.dtype == INT4.dtype else data
    values = codes.to(torch.promote_types(dtype, torch.float32))
    middle = STORED_AS[data.dtype].middle
    values = values - (middle if zero_point is None else spread(zero_point, block, values))
    return (values * spread(scale, block, values)).to(dtype).contiguous()


def where_unsaturated(
    values: Tensor,
    x: Any,
    scale: Tensor | None,
    zero_point: Tensor | None,
    dtype: torch.dtype,
    block: Sequence[int],
) -> Tensor:
    """The values, with zeros where `x` saturates, which it cannot under scales found from it."""
    if scale is None:
        return values
    format = STORED_AS[dtype]
    codes = steps(x.detach().float(), scale, zero_point, format, block)
    return torch.where((codes >= format.lowest) & (codes <= format.highest), values, 0)


def fake_quantize(x: Tensor, *request: Any) -> Tensor:
    parts = quantize(x, *request)
    rounded = dequantize(*parts, request[3], x.shape[-1], x.dtype)
    return rounded + where_unsaturated(x - x.detach(), x, *request[:4])


def spread(per_block: Tensor, block: Sequence[int], like: Tensor) -> Tensor:
    """Each element's number, in a shape that broadcasts to that of `like`."""
    for dim, (side, size) in enumerate(zip(block, (row_count(like), like.shape[-1]), strict=True)):
        if side > 1:
            per_block = per_block.index_select(dim, torch.arange(size, device=like.device) // side)
    return per_block.reshape(*like.shape[:-1], per_block.shape[1]) if block[0] else per_block[0]


def _found_scales(
    x: Tensor, format: Format, block: Sequence[int], symmetric: bool
) -> tuple[Tensor, Tensor | None]:
    blocks = _in_blocks(x, block)
    if symmetric:
        return _scale(blocks.abs().amax((1, 3)), format.highest - format.middle), None
    # The range holds zero, so that zero has a code.
    above, below = blocks.amax((1, 3)).clamp_min(0), -blocks.amin((1, 3)).clamp_max(0)
    # In halves, whose sum cannot overflow.
    scale = _scale(above / 2 + below / 2, (format.highest - format.lowest) / 2)
    zero_point = ((below / scale).round().nan_to_num() + format.lowest).clamp_max(format.highest)
    return scale, zero_point.to(torch.int8)


def _scale(extent: Tensor, levels: float) -> Tensor:
    # On a GPU, torch would multiply by the reciprocal of a plain number.
    return (extent / torch.full_like(extent, levels)).clamp_min(LEAST_SCALE)


def _in_blocks(x: Tensor, block: Sequence[int]) -> Tensor:
    """[blocks down, rows, blocks across, columns], filled up with zeros."""
    rows, columns = row_count(x), x.shape[-1]
    down, across = scale_shape(rows, columns, block)
    height, width = (
        max(min(side, size) if side and isinstance(size, int) else side or size, 1)
        for side, size in zip(block, (rows, columns), strict=True)
    )
    filled = F.pad(x.reshape(rows, columns), (0, across * width - columns, 0, down * height - rows))
    return filled.reshape(down, height, across, width)


def without_autocast(x: Tensor) -> torch.autocast:
    return torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False)
