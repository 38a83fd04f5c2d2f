"""Sorts the slots (each token's k choices) by expert, and moves rows between the two orders."""

from typing import NamedTuple

import torch
from torch import Tensor

from hpc_ops.runtime.layout import DTYPE_CODES, aligned_copy, ceil_div
from hpc_ops.runtime.library import launch

# The sort keeps eight counts for each expert in shared memory.
MAX_EXPERTS = 2048
MAX_SLOTS = 2**30
_SLOTS_PER_BLOCK = 2048
# Each block reads the counts of all the others.
_MAX_BLOCKS = 64


class Order(NamedTuple):
    """Fills an `ExpertOrder` of csrc/moe/dispatch.h, which says what each field means."""

    indices: Tensor
    experts: int
    slots: int
    k: int

    @property
    def ends(self) -> Tensor:
        return self.indices[: self.experts]

    @property
    def tokens(self) -> Tensor:
        return self.indices[self.experts + self.slots :]

    @property
    def groups(self) -> tuple[Tensor, int, int]:
        """Fills a `Groups` of csrc/tile/groups.h."""
        return self.indices, self.experts, self.slots


def sort_slots(device: int, expert_ids: Tensor, experts: int) -> Order:
    slots = expert_ids.numel()
    blocks = min(ceil_div(slots, _SLOTS_PER_BLOCK), _MAX_BLOCKS)
    indices = expert_ids.new_empty(experts + 2 * slots + blocks * experts, dtype=torch.int32)
    order = Order(indices, experts, slots, expert_ids.shape[-1])
    launch("moe_sort", device, order, expert_ids.contiguous(), expert_ids.itemsize == 8, blocks)
    return order


def _matrix(rows: Tensor) -> tuple[Tensor, int, int]:
    return rows, DTYPE_CODES[rows.dtype], rows.shape[-1]


def _slot_weights(weights: Tensor | None) -> tuple[Tensor | None, int]:
    return (None, 0) if weights is None else (weights.contiguous(), DTYPE_CODES[weights.dtype])


def spread(device: int, order: Order, tokens: Tensor) -> Tensor:
    """Each row's token. The rows past the last expert's are not written."""
    rows = tokens.new_empty(order.slots, tokens.shape[-1])
    launch("moe_spread", device, order, aligned_copy(tokens), _matrix(rows))
    return rows


def combine(device: int, order: Order, rows: Tensor, weights: Tensor | None, out: Tensor) -> None:
    launch("moe_combine", device, order, _matrix(rows), _slot_weights(weights), out)


def clear_unused(device: int, order: Order, rows: Tensor) -> None:
    launch("moe_clear", device, order, _matrix(rows))


def through_gate(
    device: int,
    order: Order,
    inner: Tensor,
    projected: Tensor,
    weights: Tensor,
    weights_grad: Tensor | None,
) -> Tensor:
    """The gradient of the gates and ups, from `inner`, that of their product before its weight.

    `inner` is left holding the weighted product.
    """
    grad = inner.new_empty(*projected.shape)
    sources = _matrix(inner), aligned_copy(projected), _slot_weights(weights)
    launch("moe_gate_gradient", device, order, *sources, grad, weights_grad)
    return grad
