"""How the kernels see a tensor [N, C, *], in either memory format and for either norm."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from hpc_ops.elementwise import copying
from hpc_ops.runtime.layout import PACK_BYTES


class View(NamedTuple):
    """A dense tensor [samples, runs, channels, width].

    Each `group` adjacent channels of a sample share a mean and a variance. To BatchNorm the whole
    batch is one sample. With channels last the pixels are the runs; otherwise they are the width.
    """

    samples: int
    runs: int
    channels: int
    width: int
    group: int

    @property
    def groups(self) -> int:
        return self.samples * self.channels // self.group


def view_of(shape: torch.Size, contiguous: bool, groups: int | None) -> View:
    """For a tensor from `dense_like` that is not empty. `groups` is None for BatchNorm."""
    batch, channels, pixels = shape[0], shape[1], shape[2:].numel()
    runs, width = (1, pixels) if contiguous else (pixels, 1)
    if groups is None:
        return View(1, batch * runs, channels, width, 1)
    return View(batch, runs, channels, width, channels // groups)


def dense_like(x: Tensor) -> Tensor:
    """An empty tensor that is contiguous, or has its channels last if `x` suggests that."""
    if x.is_contiguous():
        return torch.empty_like(x)
    if x.dim() == 3 and x.stride(1) == 1:
        _, channels, length = x.shape
        return x.new_empty_strided(x.shape, (length * channels, 1, channels))
    if x.is_contiguous(memory_format=torch.channels_last):
        return torch.empty_like(x)
    return torch.empty_like(x, memory_format=suggest_memory_format(x))


def conformed(tensor: Tensor, dense: Tensor) -> Tensor:
    """The tensor, or a copy, that starts on a 16-byte boundary and is in the order of `dense`."""
    if tensor.data_ptr() % PACK_BYTES == 0 and _in_one_order(tensor, dense):
        return tensor
    target = torch.empty_like(dense)
    copying.copy(target, tensor)
    return target


def _in_one_order(a: Tensor, b: Tensor) -> bool:
    first, second = a.stride(), b.stride()
    return first == second or all(
        size == 1 or i == j for size, i, j in zip(a.shape, first, second, strict=True)
    )
