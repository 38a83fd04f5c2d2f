"""The order of a tensor's dimensions in memory, and empty results that keep it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hpc_ops.runtime.errors import bad_argument


def memory_order(strides: Sequence[int]) -> list[int]:
    """The dimensions from the outermost in memory to the innermost."""
    return sorted(range(len(strides)), key=strides.__getitem__, reverse=True)


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides, span = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim] = span
        span = span * torch.sym_max(shape[dim], 1)
    return tuple(strides)


def broadcast_strides(shape: Sequence[int], strides: Sequence[int], dims: int) -> tuple[int, ...]:
    """The strides that walk a tensor once it is broadcast to `dims` dimensions."""
    own = (0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))
    return (*[0] * (dims - len(shape)), *own)


def empty_broadcast(op: str, x: Tensor, y: Tensor, dtype: torch.dtype) -> Tensor:
    """An empty result with the shape and strides that torch gives to `x + y`."""
    own = x.shape
    shape = own if own == y.shape else _broadcast_shape(op, x, y)
    if own == shape and 0 not in x.stride():
        return torch.empty_like(x) if dtype == x.dtype else torch.empty_like(x, dtype=dtype)
    order = _agreed_order([broadcast_strides(t.shape, t.stride(), len(shape)) for t in (x, y)])
    return x.new_empty_strided(shape, dense_strides(shape, order), dtype=dtype)


def _broadcast_shape(op: str, x: Tensor, y: Tensor) -> tuple[int, ...]:
    shape, shorter = (list(x.shape), y.shape) if x.dim() >= y.dim() else (list(y.shape), x.shape)
    for dim, size in enumerate(shorter, -len(shorter)):
        if shape[dim] == 1:
            shape[dim] = size
        elif size != 1 and size != shape[dim]:
            raise bad_argument(op, "other", f"broadcast with {list(x.shape)}", list(y.shape))
    return tuple(shape)


def _agreed_order(operands: Sequence[Sequence[int]]) -> list[int]:
    """Two dimensions are ordered by the first operand that is broadcast in neither."""
    inner_first = list(reversed(range(len(operands[0]))))
    for moving in range(1, len(inner_first)):
        for place in reversed(range(moving)):
            pairs = [(s[inner_first[place]], s[inner_first[moving]]) for s in operands]
            verdicts = [a > b for a, b in pairs if a != 0 and b != 0 and a != b]
            if verdicts and not verdicts[0]:
                break
            if verdicts:
                inner_first[place], inner_first[moving] = inner_first[moving], inner_first[place]
                moving = place
    return inner_first[::-1]
