"""Brings tensors into the form that every kernel may rely on: dense, aligned rows of packs."""

import torch
from torch import Tensor

from hpc_ops.attention.problem import Heads
from hpc_ops.runtime.layout import PACK_BYTES, round_up


def packed_depth(tensor: Tensor) -> int:
    return round_up(max(tensor.shape[-1], 1), PACK_BYTES // tensor.itemsize)


def _as_is(tensor: Tensor, depth: int) -> Heads | None:
    batch, heads, rows, width = tensor.shape
    batch_stride, head_stride, row_stride, step = tensor.stride()
    # The stride of a lone element can be anything.
    batch_stride, head_stride = batch_stride * (batch > 1), head_stride * (heads > 1)
    row_stride = row_stride if rows > 1 else depth
    bits = tensor.data_ptr() | (batch_stride | head_stride | row_stride) * tensor.itemsize
    if width != depth or step != 1 or row_stride < depth or bits % PACK_BYTES:
        return None
    return tensor, batch_stride, head_stride, row_stride


def _dense(tensor: Tensor) -> Heads:
    heads = _as_is(tensor, tensor.shape[3])
    assert heads
    return heads


def source(tensor: Tensor, depth: int) -> Heads:
    """The tensor, or a copy of it whose rows are filled to `depth` with zeros."""
    if heads := _as_is(tensor, depth):
        return heads
    *rows, width = tensor.shape
    copy = (tensor.new_empty if width == depth else tensor.new_zeros)(*rows, depth)
    copy[..., :width] = tensor
    return _dense(copy)


def target(tensor: Tensor, depth: int) -> Heads:
    """The tensor, or a wider one that `settle` copies into it."""
    return _as_is(tensor, depth) or _dense(tensor.new_empty(*tensor.shape[:3], depth))


def settle(tensor: Tensor, written: Heads) -> None:
    if written[0] is not tensor:
        tensor.copy_(written[0][..., : tensor.shape[3]])


def offsets(tensor: Tensor | None) -> Tensor | None:
    if tensor is not None and tensor.dtype != torch.int32:
        tensor = tensor.clamp(0, torch.iinfo(torch.int32).max).int()
    return tensor if tensor is None else tensor.contiguous()
