"""Operands as the copy engine sees them, and the copies that make them so.

The records here fill their namesakes in csrc/core/images.h and csrc/conv/implicit/sm90.
"""

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from hpc_ops.conv.formats import NCHW, NHWC, dense_strides
from hpc_ops.conv.geometry import Shape
from hpc_ops.conv.problem import Problem
from hpc_ops.runtime.layout import PACK_BYTES, ceil_div, round_up
from hpc_ops.runtime.library import launch

LINE_BYTES = 128
SIDE = 64
SQUARE_BYTES = SIDE * LINE_BYTES
# What one instruction sums over.
SLICE_BYTES = 32


class Method(IntEnum):
    BF16 = 0
    FP16 = 1
    PARTS = 2
    TF32 = 3


class Arithmetic(NamedTuple):
    method: Method
    # Of bf16, into which each fp32 value is cut.
    parts: int = 1

    @property
    def itemsize(self) -> int:
        """Of what the tensor cores read."""
        return 4 if self.method == Method.TF32 else 2

    @property
    def terms(self) -> int:
        return self.parts * (self.parts + 1) // 2


def arithmetic_of(problem: Problem) -> Arithmetic:
    if problem.dtype != torch.float32:
        return Arithmetic(Method.BF16 if problem.dtype == torch.bfloat16 else Method.FP16)
    return Arithmetic(Method.TF32) if problem.tf32 else Arithmetic(Method.PARTS, 3)


class Extent(NamedTuple):
    size: int
    stride: int


class Channels(NamedTuple):
    per_group: int
    group_stride: int
    part_stride: int


class Rearrangement(NamedTuple):
    element_bytes: int
    parts: int
    images: Extent
    rows: Extent
    columns: Extent
    groups: Extent
    channels: Extent
    padded_channels: int

    @property
    def elements(self) -> int:
        """Of each part of the target."""
        pixels = self.images.size * self.rows.size * self.columns.size
        return pixels * self.groups.size * self.padded_channels

    @property
    def target_bytes(self) -> int:
        return self.elements * (2 * self.parts if self.parts > 1 else self.element_bytes)

    def empty(self, like: Tensor) -> Tensor:
        return like.new_empty(self.target_bytes // self.element_bytes)


_NO_COPY = Rearrangement._make((0, 0, *[Extent(0, 0)] * 5, 0))


def rearranged(
    device: int,
    first: Tensor,
    first_copy: Rearrangement | None,
    second: Tensor,
    second_copy: Rearrangement | None,
) -> tuple[Tensor, Tensor]:
    """Each tensor or its copy, made by one launch."""
    if first_copy is None:
        if second_copy is None:
            return first, second
        return rearranged(device, second, second_copy, first, None)[::-1]
    target = first_copy.empty(first)
    other = second_copy and second_copy.empty(second)
    copies = (first, target, first_copy), (second, other, second_copy or _NO_COPY)
    launch("conv_rearrange_sm90", device, *copies)
    return target, second if other is None else other


def format_of(formats: int | None) -> int:
    """The one in which a tensor reaches the kernels."""
    return NCHW if formats == NCHW else NHWC


class Images(NamedTuple):
    """An image tensor with dense channels."""

    images: Extent
    rows: Extent
    columns: Extent
    channels: Channels
    copy: Rearrangement | None

    def straddles(self, itemsize: int) -> bool:
        """Whether pixels start in the midst of cache lines."""
        return straddles(self.channels.group_stride * itemsize)

    def slow_lines(self, itemsize: int) -> float:
        """The share of its lines that end in zeros. Those that split a sector count twice."""
        pixel_bytes = self.channels.group_stride * itemsize
        weight = (pixel_bytes % LINE_BYTES > 0) + (pixel_bytes % SLICE_BYTES > 0)
        return weight / ceil_div(pixel_bytes, LINE_BYTES)


def straddles(pixel_bytes: int) -> bool:
    return pixel_bytes % LINE_BYTES > 0 and LINE_BYTES % pixel_bytes > 0


def images_of(
    shape: Shape, format: int, groups: int, itemsize: int, arithmetic: Arithmetic
) -> Images:
    batch, channels, height, width = shape
    per_group = padded = channels // groups
    # An instruction must not reach into the next group or part. Past the last it finds zeros.
    multiple = SLICE_BYTES if groups > 1 or arithmetic.parts > 1 else PACK_BYTES
    copy = None
    if format != NHWC or arithmetic.parts > 1 or per_group * itemsize % multiple:
        padded = round_up(per_group, SLICE_BYTES // arithmetic.itemsize)
        image, channel, row, column = dense_strides(shape, format)
        copy = Rearrangement(
            itemsize,
            arithmetic.parts,
            Extent(batch, image),
            Extent(height, row),
            Extent(width, column),
            Extent(groups, per_group * channel),
            Extent(per_group, channel),
            padded,
        )
    line = arithmetic.parts * groups * padded
    return Images(
        Extent(batch, height * width * line),
        Extent(height, width * line),
        Extent(width, line),
        Channels(per_group, padded, groups * padded),
        copy,
    )


class FilterLayout(NamedTuple):
    dense: int
    lines: Extent
    taps: Extent
    groups: Extent
    parts: Extent


class Filters(NamedTuple):
    layout: FilterLayout
    k_major: bool
    copy: Rearrangement | None


def filters_of(problem: Problem, arithmetic: Arithmetic, transposed: bool) -> Filters:
    """`transposed` sums over the weight's first dimension, as the input gradient does."""
    g, itemsize, parts = problem.geometry, problem.dtype.itemsize, arithmetic.parts
    channels, filters, taps = g.group_channels, g.group_filters, g.taps
    is_dense = (problem.weight or 0) & NHWC and channels * itemsize % PACK_BYTES == 0
    if is_dense and parts == 1 and not (transposed and itemsize == 4):
        filter_stride = taps * channels
        layout = FilterLayout(
            channels,
            Extent(filters, filter_stride),
            Extent(taps, channels),
            Extent(g.groups, filters * filter_stride),
            Extent(1, channels),
        )
        return Filters(layout, not transposed, None)

    by_filter, by_channel, by_row, by_column = problem.weight_strides
    rows, columns = Extent(g.kernel_h, by_row), Extent(g.kernel_w, by_column)
    summed = Extent(filters, by_filter) if transposed else Extent(channels, by_channel)
    padded = round_up(summed.size, SLICE_BYTES // arithmetic.itemsize)
    if transposed:
        groups, part = Extent(g.groups, filters * by_filter), g.groups * padded
        kept, line = Extent(channels, by_channel), parts * part
        # The copy reads along its last axis.
        if by_channel == 1:
            axes, steps = (rows, columns, kept), (line, channels * line, padded)
        else:
            axes, steps = (kept, rows, columns), (taps * line, line, padded)
    else:
        groups, part, line = Extent(1, 0), padded, parts * padded
        axes = Extent(g.filters, by_filter), rows, columns
        steps = taps * line, line, filters * taps * line
    sizes = channels if transposed else filters, taps, g.groups
    lines, tap_extent, group_extent = map(Extent, sizes, steps)
    layout = FilterLayout(padded, lines, tap_extent, group_extent, Extent(parts, part))
    return Filters(layout, True, Rearrangement(itemsize, parts, *axes, groups, summed, padded))
