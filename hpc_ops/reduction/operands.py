"""Gets tensors ready for the row kernels."""

import torch
from torch import Tensor

from hpc_ops.runtime.layout import PACK_BYTES, as_rows
from hpc_ops.runtime.plans import Plan


def dense_like(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


def rows_in_phase(tensor: Tensor, dims: int, width: int) -> tuple[Tensor | None, int]:
    """As `as_rows`, with each row as far from a 16-byte boundary as it is in a new dense tensor.

    A kernel can then cut the rows of all its inputs and outputs into the same packs.
    """
    if tensor.is_contiguous() and tensor.data_ptr() % PACK_BYTES == 0:
        return tensor, width
    rows, stride = as_rows(tensor, dims, width)
    if rows is tensor and (tensor.data_ptr() | (stride - width) * tensor.itemsize) % PACK_BYTES:
        return tensor.clone(memory_format=torch.contiguous_format), width
    return rows, stride


def workspace(plan: Plan, like: Tensor) -> Tensor | None:
    size = plan.workspace_bytes
    return like.new_empty(size, dtype=torch.uint8) if size else None
