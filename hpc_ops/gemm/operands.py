"""How a strided tensor becomes a batch of matrices that the copy engine (TMA) can read."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hpc_ops.gemm.problem import Placement
from hpc_ops.runtime.layout import PACK_BYTES, merged_stride, round_up

# Addresses and strides must be multiples of 16 bytes.
ALIGNED_ELEMENTS = 8


class Layout(NamedTuple):
    """Fills a `MatrixLayout` of csrc/core/matrices.h. Strides count elements."""

    # Between rows, or between columns if the matrix is not row-major.
    stride: int
    # Zero if the whole batch shares one matrix.
    batch_stride: int
    row_major: bool


ABSENT = None, Layout(0, 0, True)


class Operand(NamedTuple):
    layout: Layout
    # The size of the copy that `repacked` must first make, or zero if the tensor serves as it is.
    copied_elements: int


def placement(tensor: Tensor) -> Placement:
    return tensor.shape, tensor.stride(), tensor.data_ptr() % PACK_BYTES == 0


def allows_tf32() -> bool:
    """The one switch that reflects all of torch's, and never raises."""
    return torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"


def describe(
    shape: Sequence[int],
    strides: Sequence[int],
    aligned: bool,
    size: tuple[int, int, int],
    *,
    transposable: bool = True,
) -> Operand:
    """`size` is (batch, rows, columns). Without a batch, all leading dimensions make the rows."""
    batch, rows, columns = size
    batch_stride = strides[0] if batch > 1 else 0
    first = int(batch > 1)
    row_stride = merged_stride(shape[first:-1], strides[first:-1], 1)
    by_rows = (strides[-1], columns), (row_stride, rows)
    for row_major in (True, False) if transposable else (True,):
        (inner_stride, length), (stride, count) = by_rows if row_major else by_rows[::-1]
        if count == 1:
            stride = round_up(length, ALIGNED_ELEMENTS)
        is_dense = (length == 1 or inner_stride == 1) and stride is not None and stride >= length
        if aligned and is_dense and stride and (stride | batch_stride) % ALIGNED_ELEMENTS == 0:
            return Operand(Layout(stride, batch_stride, row_major), 0)
    # A copy that keeps the major order is the faster one.
    row_major = not (transposable and row_stride == 1 and rows > 1 and strides[-1] != 1)
    count, length = (rows, columns) if row_major else (columns, rows)
    stride = round_up(length, ALIGNED_ELEMENTS)
    matrices = batch if batch_stride else 1
    layout = Layout(stride, count * stride if batch_stride else 0, row_major)
    return Operand(layout, matrices * count * stride)


def repacked(tensor: Tensor, operand: Operand, size: tuple[int, int, int]) -> Tensor:
    """A copy of the tensor in the operand's layout."""
    stride, batch_stride, row_major = operand.layout
    if size[0] > 1 and not batch_stride:
        tensor, size = tensor[0], (1, *size[1:])
    strides = (batch_stride, stride, 1) if row_major else (batch_stride, 1, stride)
    copy = tensor.new_empty(operand.copied_elements).as_strided(size, strides)
    copy.view(tensor.shape).copy_(tensor)
    return copy
