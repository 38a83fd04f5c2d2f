"""How a strided tensor becomes a batch of matrices that the copy engine (TMA) can read."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpc_ops.gemm.problem import Placement
from hpc_ops.runtime.layout import PACK_BYTES, merged_stride, next_power_of_two, round_up
from hpc_ops.runtime.library import launch

# Addresses and strides must be multiples of 16 bytes: so many 16-bit elements.
ALIGNED_ELEMENTS = 8
# The copy engine is fastest on lines that start on a cache line.
CACHE_LINE_BYTES = 128
_MAX_COPIES = 3
_MAX_LINES = 2**31 - 1024


class Layout(NamedTuple):
    """Fills a `MatrixLayout` of csrc/core/matrices.h. Strides count elements."""

    # Between rows, or between columns if the matrix is not row-major.
    stride: int
    # Zero if the whole batch shares one matrix.
    batch_stride: int
    row_major: bool


ABSENT = None, Layout(0, 0, True)


class Lines(NamedTuple):
    """Fills a `Lines` of csrc/gemm/repack.h, which says what each field means."""

    element_bytes: int
    length: int
    step: int
    group_lines: int
    stride: int
    groups: int
    group_stride: int
    target_stride: int


_NO_COPIES = ((None, None, Lines(*[0] * len(Lines._fields))),) * _MAX_COPIES


class Operand(NamedTuple):
    layout: Layout
    # The size of the copy that `repacked` must first make, or zero if the tensor serves as it is.
    copied_elements: int = 0
    # What the copy reads, unless the tensor has more dimensions than the kernel walks.
    source: Lines | None = None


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
    itemsize: int = 2,
    transposable: bool = True,
) -> Operand:
    """`size` is (batch, rows, columns). Without a batch, all leading dimensions make the rows.

    The layout is row-major unless `transposable`. A copy's lines are padded with zeros.
    """
    batch, rows, columns = size
    pack = PACK_BYTES // itemsize
    batch_stride = strides[0] if batch > 1 else 0
    first = int(batch > 1)
    row_stride = merged_stride(shape[first:-1], strides[first:-1], 1)
    by_rows = (strides[-1], columns), (row_stride, rows)
    for row_major in (True, False) if transposable else (True,):
        (inner_stride, length), (stride, count) = by_rows if row_major else by_rows[::-1]
        if count == 1:
            stride = round_up(length, pack)
        is_dense = (length == 1 or inner_stride == 1) and stride is not None and stride >= length
        if aligned and is_dense and stride and (stride | batch_stride) % pack == 0:
            return Operand(Layout(stride, batch_stride, row_major))
    # A copy that keeps the major order is the faster one.
    row_major = not (transposable and row_stride == 1 and rows > 1 and strides[-1] != 1)
    (step, length), (stride, count) = by_rows if row_major else by_rows[::-1]
    padded = _padded(length * itemsize) // itemsize
    matrices = batch if batch_stride else 1
    layout = Layout(padded, count * padded if batch_stride else 0, row_major)
    if stride is None:
        walk = None if batch_stride else _in_two_levels(shape[first:-1], strides[first:-1])
    else:
        walk = count, stride, matrices, batch_stride
    source = None
    if walk and step is not None and max(matrices * count, padded) <= _MAX_LINES:
        source = Lines(itemsize, length, step if length > 1 else 1, *walk, padded)
    return Operand(layout, matrices * count * padded, source)


def _padded(line_bytes: int) -> int:
    """Whole cache lines or, for a short line, a fraction of one."""
    return round_up(
        line_bytes, min(CACHE_LINE_BYTES, next_power_of_two(max(line_bytes, PACK_BYTES)))
    )


def _in_two_levels(
    shape: Sequence[int], strides: Sequence[int]
) -> tuple[int, int, int, int] | None:
    """The size and stride of an inner and of an outer dimension that walk all of these."""
    for cut in range(1, len(shape)):
        inner = merged_stride(shape[cut:], strides[cut:], 1)
        outer = merged_stride(shape[:cut], strides[:cut], 1)
        if inner is not None and outer is not None:
            return math.prod(shape[cut:]), inner, math.prod(shape[:cut]), outer
    return None


def repacked(device: int, *operands: tuple[Any, Operand | None]) -> list[Any]:
    """Each of up to three tensors (or None), or else its flat copy in the operand's layout.

    One launch makes all the copies.
    """
    tensors, copies = [], []
    for tensor, operand in operands:
        if operand is None or not operand.copied_elements:
            tensors.append(tensor)
        elif operand.source is None:
            tensors.append(_copied_by_torch(tensor, operand))
        else:
            tensors.append(copy := tensor.new_empty(operand.copied_elements))
            copies.append((tensor, copy, operand.source))
    if copies:
        launch("repack", device, *copies, *_NO_COPIES[len(copies) :])
    return tensors


def _copied_by_torch(tensor: Tensor, operand: Operand) -> Tensor:
    stride, _, row_major = operand.layout
    source = tensor if row_major else tensor.mT
    copy = tensor.new_zeros(source.shape[:-1].numel() * stride)
    copy.view(*source.shape[:-1], stride)[..., : source.shape[-1]].copy_(source)
    return copy


def repack_time(*operands: Operand | None) -> float:
    """The microseconds that `repacked` adds to a product."""
    total = 0.0
    for operand in operands:
        if operand and operand.copied_elements:
            source = operand.source
            cost = source.element_bytes * (1 if source.step == 1 else 1.3) if source else 8
            total += cost * operand.copied_elements
    return 1.6 + total / 1.5e6 if total else 0.0
