"""Multiplies a gradient by factors that are on the device."""

from torch import Tensor

from hpc_ops.runtime.layout import DTYPE_CODES, rows_are_packed
from hpc_ops.runtime.library import launch


def scale(out: Tensor, values: Tensor, scales: Tensor) -> Tensor:
    """`out` is dense. `scales` is dense and fp32, with one factor for each row or one for all."""
    if count := out.numel():
        values = (values.float() if values.itemsize == 8 else values).contiguous()
        width = count // scales.numel()
        packed = rows_are_packed(width, out.itemsize, (out, width), (values, width))
        kinds = DTYPE_CODES[out.dtype], values.dtype != out.dtype, packed
        launch("scale_rows", out.get_device(), out, values, scales, count, width, *kinds)
    return out
