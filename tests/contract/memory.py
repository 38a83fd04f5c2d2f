"""Tensors in awkward layouts, and memory in which a stray read or a missed write shows as NaN."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

from hpc_ops.runtime import allocation

_ALLOCATORS = {
    torch: ("empty", "empty_like", "empty_strided"),
    torch.Tensor: ("new_empty", "new_empty_strided"),
    allocation: ("empty",),
}


def storage_bytes(tensor):
    return torch.tensor((), dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def twin(tensor):
    """A new leaf with the same strides and offset, over a copy of the whole storage."""
    copy = torch.tensor((), dtype=tensor.dtype, device=tensor.device)
    storage = tensor.untyped_storage().clone()
    copy.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return copy.requires_grad_(tensor.requires_grad)


def same_bits(a, b):
    if a is None or b is None:
        return a is b
    a, b = (t.detach().clone(memory_format=torch.contiguous_format).view(-1) for t in (a, b))
    return torch.equal(a.view(torch.uint8), b.view(torch.uint8))


def _poison(tensor):
    """All bits set is NaN in every floating-point format, and -1 as an index."""
    if type(tensor) is torch.Tensor and not tensor.is_meta:
        storage_bytes(tensor).fill_(0xFF)
    return tensor


@contextmanager
def poisoned_allocations():
    """The allocator would otherwise hand back the last run's output, right answer included."""

    def poisoning(allocate):
        return lambda *args, **kwargs: _poison(allocate(*args, **kwargs))

    with ExitStack() as stack:
        for owner, names in _ALLOCATORS.items():
            for name in names:
                stack.enter_context(mock.patch.object(owner, name, poisoning(getattr(owner, name))))
        yield


def _placed(tensor, buffer_shape, view):
    placed = view(_poison(tensor.new_empty(buffer_shape))).detach()
    return placed.copy_(tensor.detach()).requires_grad_(tensor.requires_grad)


def transposed(tensor):
    if tensor.dim() < 2:
        return stepped(tensor)
    return _placed(tensor, tensor.mT.shape, lambda buffer: buffer.mT)


def sliced(tensor):
    """Dense rows with gaps between them, as aligned as they were."""
    if tensor.dim() == 0:
        return tensor
    *leading, width = tensor.shape
    return _placed(tensor, (*leading, width + 16), lambda buffer: buffer[..., :width])


def stepped(tensor):
    return _placed(tensor, (*tensor.shape, 2), lambda buffer: buffer[..., 0])


def offset(tensor):
    """Contiguous, but one element past an aligned address."""
    return _placed(tensor, (tensor.numel() + 2,), lambda buffer: buffer[1:-1].view(tensor.shape))


def expanded(tensor):
    """The first slice, repeated by a stride of 0. Unlike the other layouts it changes values."""
    if tensor.dim() == 0:
        return tensor
    return tensor.detach()[:1].expand(tensor.shape).requires_grad_(tensor.requires_grad)


def constant(tensor):
    """The first element, with every stride 0, as the gradient of a sum arrives."""
    first = tensor.detach()[(slice(1),) * tensor.dim()]
    return first.expand(tensor.shape).requires_grad_(tensor.requires_grad)


def with_wild_unit_strides(tensor):
    """A dimension of size 1 may have any stride, here a huge and odd one."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    strides = [2**40 + 1 if size == 1 else stride for size, stride in pairs]
    return tensor.detach().as_strided(tensor.shape, strides).requires_grad_(tensor.requires_grad)


LAYOUTS = (transposed, sliced, stepped, offset, expanded)
