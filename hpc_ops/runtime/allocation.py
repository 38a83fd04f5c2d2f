"""Empty tensors from torch's allocator, without the host time of the dispatcher."""

import torch
from torch import Tensor

# What Inductor's code allocates with. It knows only the current device, and only plain tuples.
_on_current_card = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def empty(
    device: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    """For code that runs on real tensors: no tracer sees it."""
    if device == torch._C._cuda_getDevice():
        return _on_current_card(shape, strides, dtype)
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def scratch(device: int, count: int, dtype: torch.dtype) -> Tensor:
    return empty(device, (count,), (1,), dtype)
