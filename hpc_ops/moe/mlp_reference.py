"""`moe_mlp` and its gradients in stock torch, with shapes that do not depend on the routing."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hpc_ops.elementwise.gating import stock_gate, stock_gate_gradients


class _Blocks:
    """The slots, sorted by expert into blocks of one height, each of which has one expert.

    At the average expert's height, any routing fits twice as many blocks as there are experts.
    """

    def __init__(self, expert_ids: Tensor, experts: int) -> None:
        self.shape, self.experts, device = expert_ids.shape, experts, expert_ids.device
        ids = expert_ids.flatten().long()
        slots = ids.shape[0]
        height = (slots + experts - 1) // experts
        ids, order = torch.where(ids < 0, experts, ids).sort(stable=True)
        bounds = torch.searchsorted(ids, torch.arange(experts + 1, device=device))
        blocks = (bounds.diff() + height - 1) // torch.sym_max(height, 1)
        block_ends = blocks.cumsum(0)
        block = torch.arange(torch.sym_min(slots, 2 * experts), device=device)
        self.expert = torch.searchsorted(block_ends, block, right=True).clamp(max=experts - 1)
        self.is_spare = block >= block_ends[-1]
        start = bounds[self.expert] + (block - (block_ends - blocks)[self.expert]) * height
        rows = start[:, None] + torch.arange(height, device=device)
        # Padding takes the row and the slot after the last, which hold zeros and are dropped.
        self.rows = torch.where(rows < bounds[self.expert + 1, None], rows, slots)
        self.slots = F.pad(order, (0, 1), value=slots)[self.rows]

    def of_tokens(self, x: Tensor) -> Tensor:
        tokens = x.reshape(self.shape[:-1].numel(), x.shape[-1])
        return F.pad(tokens, (0, 0, 0, 1))[self.slots // torch.sym_max(self.shape[-1], 1)]

    def of_slots(self, values: Tensor) -> Tensor:
        return F.pad(values.flatten(), (0, 1))[self.slots, None]

    def of_experts(self, weight: Tensor) -> Tensor:
        return weight[self.expert].masked_fill_(self.is_spare[:, None, None], 0)

    def to_rows(self, values: Tensor) -> Tensor:
        return self._placed(self.rows, values)

    def to_slots(self, values: Tensor) -> Tensor:
        return self._placed(self.slots, values).view(*self.shape, values.shape[-1])

    def to_experts(self, values: Tensor) -> Tensor:
        return values.new_zeros(self.experts, *values.shape[1:]).index_add(0, self.expert, values)

    def _placed(self, places: Tensor, values: Tensor) -> Tensor:
        zeros = values.new_zeros(self.shape.numel() + 1, values.shape[-1])
        return zeros.index_put((places,), values)[:-1]


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def reference(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    weights: Tensor,
    expert_ids: Tensor,
    keep: bool,
    algorithm: str | None,
) -> tuple[Tensor, Tensor | None]:
    blocks = _Blocks(expert_ids, gate_up.shape[0])
    projected = blocks.of_tokens(x) @ blocks.of_experts(gate_up).mT
    results = stock_gate(projected, None, "silu") @ blocks.of_experts(down).mT
    out = blocks.to_slots(_widened(results) * blocks.of_slots(weights)).sum(-2)
    return out.to(results.dtype), blocks.to_rows(projected) if keep else None


def gradients_reference(
    grad: Tensor,
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    weights: Tensor,
    expert_ids: Tensor,
    kept: Tensor | None,
    needs: list[bool],
) -> tuple[Tensor | None, ...]:
    """Ignores `kept`, so that it can be differentiated again."""
    blocks = _Blocks(expert_ids, gate_up.shape[0])
    grads, rows = (_widened(blocks.of_tokens(tensor)) for tensor in (grad, x))
    gate_ups, downs = (_widened(blocks.of_experts(tensor)) for tensor in (gate_up, down))
    scales = blocks.of_slots(weights)
    projected, inner_grad = rows @ gate_ups.mT, grads @ downs
    inner = stock_gate(projected, None, "silu")
    projected_grad, _ = stock_gate_gradients(scales * inner_grad, projected, None, "silu")
    formulas = (
        lambda: blocks.to_slots(projected_grad @ gate_ups).sum(-2),
        lambda: blocks.to_experts(projected_grad.mT @ rows),
        lambda: blocks.to_experts(grads.mT @ (scales * inner)),
        lambda: blocks.to_slots(inner_grad * inner).sum(-1),
    )
    triples = zip(formulas, (x, gate_up, down, weights), needs, strict=True)
    return tuple(formula().to(of.dtype) if needed else None for formula, of, needed in triples)
