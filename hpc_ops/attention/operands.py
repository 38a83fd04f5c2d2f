"""Brings tensors into the form that every kernel may rely on: dense, aligned rows of packs."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from hpc_ops.attention.problem import Heads
from hpc_ops.runtime.layout import PACK_BYTES, round_up

# Serves every tensor with the shape, strides and dtype of the one that it was made for.
Adapter = Callable[[Tensor], Heads]


def packed_depth(tensor: Tensor) -> int:
    return round_up(max(tensor.shape[-1], 1), PACK_BYTES // tensor.itemsize)


def _strides(tensor: Tensor, depth: int) -> tuple[int, int, int] | None:
    """Those that a kernel is told, if they suit it."""
    batch, heads, rows, width = tensor.shape
    batch_stride, head_stride, row_stride, step = tensor.stride()
    # The stride of a lone element can be anything.
    batch_stride, head_stride = batch_stride * (batch > 1), head_stride * (heads > 1)
    row_stride = row_stride if rows > 1 else depth
    bits = (batch_stride | head_stride | row_stride) * tensor.itemsize
    if width != depth or step != 1 or row_stride < depth or bits % PACK_BYTES:
        return None
    return batch_stride, head_stride, row_stride


def _dense(tensor: Tensor) -> Heads:
    strides = _strides(tensor, tensor.shape[3])
    assert strides
    return tensor, *strides


def _copy(depth: int, tensor: Tensor) -> Heads:
    *rows, width = tensor.shape
    copy = (tensor.new_empty if width == depth else tensor.new_zeros)(*rows, depth)
    copy[..., :width] = tensor
    return _dense(copy)


def _room(depth: int, tensor: Tensor) -> Heads:
    return _dense(tensor.new_empty(*tensor.shape[:3], depth))


def _adapter(like: Tensor, depth: int, otherwise: Callable[[int, Tensor], Heads]) -> Adapter:
    if not (strides := _strides(like, depth)):
        return partial(otherwise, depth)
    batch, head, row = strides
    return lambda t: otherwise(depth, t) if t.data_ptr() % PACK_BYTES else (t, batch, head, row)


def source(like: Tensor, depth: int) -> Adapter:
    """Gives the tensor, or a copy of it whose rows are filled to `depth` with zeros."""
    return _adapter(like, depth, _copy)


def target(like: Tensor, depth: int) -> Adapter:
    """Gives the tensor, or a wider one that `settle` copies into it."""
    return _adapter(like, depth, _room)


def settle(tensor: Tensor, written: Heads) -> None:
    if written[0] is not tensor:
        tensor.copy_(written[0][..., : tensor.shape[3]])


def offsets(tensor: Tensor) -> Tensor:
    if tensor.dtype != torch.int32:
        tensor = tensor.clamp(0, torch.iinfo(torch.int32).max).int()
    return tensor.contiguous()
