"""How tensors look to kernels: dtype codes, alignment and rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

# In the order of `DType` in csrc/core/dtype.h.
DTYPE_CODES = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2}
PACK_BYTES = 16


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def next_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def merged_stride(shape: Sequence[int], strides: Sequence[int], default: int) -> int | None:
    """The one stride that walks all these dimensions in order, or None if there is none.

    `default` is the answer for a single element, whose strides mean nothing.
    """
    merged, span = None, 1
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size == 1:
            continue
        if merged is None:
            merged = stride
        elif stride != merged * span:
            return None
        span *= size
    return default if merged is None else merged


def as_rows(tensor: Tensor | None, dims: int, width: int) -> tuple[Tensor | None, int]:
    """The tensor (or a copy) with its last `dims` dimensions as dense rows, and their stride.

    This pair fills a `Rows` of csrc/core/rows.h.
    """
    if tensor is None or tensor.is_contiguous():
        return tensor, width
    shape, strides = tensor.shape, tensor.stride()
    if merged_stride(shape[-dims:], strides[-dims:], 1) == 1:
        stride = merged_stride(shape[:-dims], strides[:-dims], width)
        if stride is not None:
            return tensor, stride
    return tensor.contiguous(), width


def rows_are_packed(width: int, itemsize: int, *operands: tuple[Tensor | None, int]) -> bool:
    """Whether every row of every operand is a whole number of aligned 16-byte packs."""
    bits = width * itemsize
    for tensor, stride in operands:
        if tensor is not None:
            bits |= tensor.data_ptr() | stride * itemsize
    return bits % PACK_BYTES == 0


def aligned_copy(tensor: Tensor) -> Tensor:
    """The tensor itself if it is contiguous and starts on a 16-byte boundary, or else a copy."""
    if tensor.is_contiguous() and tensor.data_ptr() % PACK_BYTES == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
