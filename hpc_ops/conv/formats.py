"""Memory formats: which ones a tensor is in, and which one torch would give a result."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hpc_ops.runtime.layout import PACK_BYTES

# A tensor's formats are a sum of these: with one channel, or one pixel, it is in both. Either means
# dense, and aligned to 16 bytes. A weight [K, C, R, S] is like an image: NHWC is K, R, S, C.
NCHW, NHWC = 1, 2
# For a route that takes a tensor with whatever strides and alignment it has.
ANY = 0


def formats_of(tensor: Tensor) -> int:
    if tensor.data_ptr() % PACK_BYTES:
        return 0
    return tensor.is_contiguous() + NHWC * tensor.is_contiguous(memory_format=torch.channels_last)


def dense_formats(shape: Sequence[int], format: int) -> int:
    """All the formats of a tensor that was made in this one."""
    return NCHW | NHWC if shape[1] == 1 or shape[2] * shape[3] == 1 else format


def dense_strides(shape: Sequence[int], format: int) -> tuple[int, int, int, int]:
    _, channels, height, width = shape
    if format == NHWC:
        return height * width * channels, 1, width * channels, channels
    return channels * height * width, height * width, width, 1


def suggests_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """How torch reads a tensor's intent from its strides, even if it is not dense."""
    reached = strides[1]
    if reached == 0:
        return False
    for dim in (1, 3, 2, 0):
        # A batch of single elements has equal strides, and counts as contiguous.
        if shape[dim] == 0 or strides[dim] < reached or (dim == 0 and reached == strides[1]):
            return False
        reached = strides[dim] * shape[dim]
    return True
