"""Weights into a kernel's own order, and a kernel's partial weight gradients back out of it.

Both describe the kernel's dense array by up to five `Axis`, outermost first.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hpc_ops.conv.formats import NHWC
from hpc_ops.runtime.allocation import scratch
from hpc_ops.runtime.layout import DTYPE_CODES
from hpc_ops.runtime.library import launch

_AXES = 5


class Axis(NamedTuple):
    """Fills an `Axis` of csrc/conv/repack.h."""

    size: int
    # In torch's tensor, in elements. It may be negative, to flip a filter.
    stride: int
    # With padding, which reads as zeros and is not written back.
    padded: int


def axis(size: int, stride: int, padded: int | None = None) -> Axis:
    return Axis(size, stride, padded or size)


def _filled(axes: Sequence[Axis]) -> tuple[Axis, ...]:
    return (Axis(1, 0, 1),) * (_AXES - len(axes)) + tuple(axes)


class Repack(NamedTuple):
    """Fills a `Repack` of csrc/conv/repack.h. `repack` makes one."""

    axes: tuple[Axis, ...]
    # The element of torch's tensor at which all the axes start.
    offset: int
    itemsize: int
    elements: int

    @property
    def microseconds(self) -> float:
        return 1.56 + self.elements * self.itemsize / 750_000

    def into(self, device: int, target: Tensor, source: Tensor) -> None:
        launch("conv_repack", device, source, target, self)

    def __call__(self, device: int, source: Tensor) -> Tensor:
        """A flat copy, made by one launch."""
        target = scratch(device, self.elements, source.dtype)
        launch("conv_repack", device, source, target, self)
        return target


def repack(axes: Sequence[Axis], itemsize: int, offset: int = 0) -> Repack:
    """A thread writes a pack if the last axis is whole packs, or else one element: under 2^31."""
    return Repack(_filled(axes), offset, itemsize, math.prod(each.padded for each in axes))


def weight_axes(shape: Sequence[int], strides: Sequence[int], format: int) -> list[Axis]:
    """Of a plain weight in this format."""
    order = (0, 2, 3, 1) if format == NHWC else (0, 1, 2, 3)
    return [axis(shape[dim], strides[dim]) for dim in order]


def in_format(shape: Sequence[int], strides: Sequence[int], format: int, itemsize: int) -> Repack:
    return repack(weight_axes(shape, strides, format), itemsize)


class PartialSum(NamedTuple):
    """Fills a `PartialSum` of csrc/conv/repack.h. `partial_sum` makes one."""

    axes: tuple[Axis, ...]
    parts: int
    dtype: int
    # Of each part: those of the axes, and then any sums for the bias.
    elements: int
    bias_elements: int

    @property
    def workspace_bytes(self) -> int:
        return 4 * self.parts * (self.elements + self.bias_elements)

    @property
    def microseconds(self) -> float:
        return 1.64 + self.workspace_bytes / 2_500_000

    def empty(self, like: Tensor) -> Tensor:
        return scratch(like.get_device(), self.workspace_bytes // 4, torch.float32)

    def __call__(self, device: int, partials: Tensor, out: Tensor, bias: Tensor | None) -> None:
        launch("conv_sum_partials", device, partials, out, bias, self)


def partial_sum(
    axes: Sequence[Axis], parts: int, dtype: torch.dtype, bias_elements: int = 0
) -> PartialSum:
    """Adds up dense fp32 parts in a fixed order, and rounds once. Each has under 2^31 elements."""
    elements = math.prod(each.padded for each in axes)
    return PartialSum(_filled(axes), parts, DTYPE_CODES[dtype], elements, bias_elements)
