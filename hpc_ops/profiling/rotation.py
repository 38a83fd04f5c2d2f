"""Copies of a call's arguments, used in turn so that no call finds its inputs in the L2 cache."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

# Tiny inputs would need millions of copies, and their calls are bound by launch cost anyway.
_MAX_COPIES = 512
# An offset kept modulo this many elements keeps every alignment that a kernel can ask for.
_ALIGNMENT = 256


def tensors_in(values: Any) -> list[Tensor]:
    """The tensors in nested tuples, lists and dicts."""
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def bytes_in(values: Any) -> int:
    """The size of the dense tensors in `values`; an expanded element counts once."""
    dense = (t for t in tensors_in(values) if t.layout == torch.strided and t.numel())
    return sum(min(t.numel(), _span(t)) * t.element_size() for t in dense)


def l2_bytes(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).L2_cache_size if device.type == "cuda" else 0


def copies_to_miss(cache_bytes: int, args: tuple[Any, ...]) -> int:
    """How many copies put twice the cache between two uses of the same one."""
    size = bytes_in(args)
    return min(1 + math.ceil(2 * cache_bytes / size), _MAX_COPIES) if size else 1


def replicate(args: tuple[Any, ...], copies: int) -> list[tuple[Any, ...]]:
    """`copies` sets of arguments with the strides and alignment of `args`."""
    if copies == 1:
        return [args]
    # The originals stay out: a Parameter among plain tensors would recompile a compiled rival.
    return [copy_of(args) for _ in range(copies)]


def copy_of(values: Any) -> Any:
    """With each tensor copied, at its own strides and alignment."""
    return tree_map_only(Tensor, _copy, values)


def _span(tensor: Tensor) -> int:
    return 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def _copy(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided or not tensor.numel():
        return tensor
    # clone() alone would make a sliced or misaligned tensor dense, and so time another kernel.
    offset = int(tensor.storage_offset())
    lead = offset % _ALIGNMENT
    flat = tensor.detach().as_strided((lead + _span(tensor),), (1,), offset - lead).clone()
    copy = flat.as_strided(tensor.shape, tensor.stride(), lead)
    return copy.detach().requires_grad_(tensor.requires_grad)
