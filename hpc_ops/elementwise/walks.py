"""How kernels find a strided tensor's elements. The structures mirror csrc/core/walk.h."""

import ctypes
from collections.abc import Sequence
from ctypes import c_int, c_int16, c_int64, c_uint32, c_uint64
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from hpc_ops.elementwise.orders import broadcast_strides
from hpc_ops.runtime.layout import PACK_BYTES, ceil_div

# Counted after neighbours that one stride can walk have been merged.
MAX_DIMS = 6
_NEAR_SIZE, _NEAR_SHIFT = 1024, 21
_UNEVEN = -1

# A tensor's shape, strides and dtype, and whether it starts on a 16-byte boundary.
Placement = tuple[tuple[int, ...], tuple[int, ...], torch.dtype, bool]


def placement(tensor: Tensor) -> Placement:
    return tensor.shape, tensor.stride(), tensor.dtype, not tensor.data_ptr() % PACK_BYTES


class Dim(NamedTuple):
    size: int
    stride: int


class Access(IntEnum):
    SCATTERED = 0
    PACKED = 1
    RUNS = 2
    TURNED = 3


class HostStruct(ctypes.Structure):
    """Built once for a plan. A launcher receives its address, as it does a tensor's."""

    def data_ptr(self) -> int:
        return ctypes.addressof(self)


class Wrap(ctypes.Structure):
    _fields_ = (
        ("size", c_uint64),
        ("reciprocal", c_uint64),
        ("jump", c_int64),
        ("shift", c_uint32),
        ("near_reciprocal", c_uint32),
    )


class Walk(ctypes.Structure):
    _fields_ = (
        ("step", c_int64),
        ("spacing", c_int64),
        ("access", c_int),
        ("wrap_count", c_int16),
        ("turned_shift", c_int16),
        ("wraps", Wrap * (MAX_DIMS - 1)),
    )


def merged(dims: Sequence[Dim]) -> list[Dim]:
    """The fewest dimensions that visit the same elements in the same order, innermost first."""
    result: list[Dim] = []
    for size, stride in dims:
        if result and stride == result[-1].size * result[-1].stride:
            result[-1] = Dim(result[-1].size * size, result[-1].stride)
        elif size != 1:
            result.append(Dim(size, stride))
    return result or [Dim(1, 1)]


def dims_along(order: Sequence[int], shape: Sequence[int], tensor: Placement) -> list[Dim]:
    """The merged dimensions of a tensor that is broadcast to `shape` and visited in `order`."""
    strides = broadcast_strides(tensor[0], tensor[1], len(shape))
    return merged([Dim(shape[dim], strides[dim]) for dim in reversed(order)])


def access_to(dims: Sequence[Dim], itemsize: int, aligned: bool, pack_size: int) -> Access:
    inner, *outer = dims
    if inner.stride > 1 or (outer and inner.size < pack_size):
        return Access.SCATTERED
    alignment = min(pack_size, PACK_BYTES // itemsize)
    rows_aligned = not any(inner.size % pack_size or dim.stride % alignment for dim in outer)
    return Access.PACKED if inner.stride == 1 and aligned and rows_aligned else Access.RUNS


def walk(dims: Sequence[Dim], itemsize: int, access: Access = Access.SCATTERED) -> Walk:
    result = Walk(dims[0].stride * itemsize, _UNEVEN, access, len(dims) - 1)
    for place, (size, stride) in enumerate(dims[:-1]):
        # Rounded up, these reciprocals divide every 63-bit and every 11-bit number exactly.
        shift = (size - 1).bit_length() - 1
        result.wraps[place] = Wrap(
            size,
            ceil_div(1 << 64 + shift, size),
            (dims[place + 1].stride - size * stride) * itemsize,
            shift,
            ceil_div(1 << _NEAR_SHIFT, min(size, _NEAR_SIZE)),
        )
    return result


def even_spacing(dims: Sequence[Dim], itemsize: int, distance: int, span: int) -> int:
    """The bytes between elements `distance` apart in any aligned `span` of them, if constant."""
    below = 1
    for place, (size, stride) in enumerate(dims, 1):
        if distance % below == 0 and (place == len(dims) or below * size % span == 0):
            return distance // below * stride * itemsize
        below *= size
    return _UNEVEN
