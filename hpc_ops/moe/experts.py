"""Plans and runs the experts' products, forward and backward, on the sorted slots."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from hpc_ops.elementwise.gating import run_gate
from hpc_ops.gemm.gated import streamed
from hpc_ops.gemm.gated.tilings import block_bytes, stages_within
from hpc_ops.gemm.grouped.execution import run_grouped
from hpc_ops.gemm.operands import ABSENT, ALIGNED_ELEMENTS, Layout, describe, placement
from hpc_ops.gemm.problem import Placement
from hpc_ops.moe import dispatch
from hpc_ops.moe.dispatch import Order
from hpc_ops.runtime.activations import ACTIVATIONS
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.errors import bad_argument
from hpc_ops.runtime.layout import DTYPE_CODES, aligned_copy
from hpc_ops.runtime.library import launch
from hpc_ops.runtime.planner import Planner
from hpc_ops.runtime.plans import Plan

# Of x, the two weights and the routing weights, where they are needed.
Gradients = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]

_SILU = ACTIVATIONS["silu"].code
# Up to so many rows for the average expert, few experts outgrow the small tile.
_FEW_ROWS = 40
# Likewise for the streamed kernel, which reads the weights again for every 8 rows.
_STREAMED_ROWS = 4


class GateUpTiling(NamedTuple):
    """Fills a `GateUpTiling` of csrc/moe/sm90/gate_up.h."""

    side: int
    stages: int
    blocks: int
    reads_once: bool


class FusedLaunch(NamedTuple):
    layout: Layout
    tiling: GateUpTiling

    def __str__(self) -> str:
        return f"{self.tiling.side}x{self.tiling.side}"


class StreamedLaunch(NamedTuple):
    gate_up: Layout
    down: Layout
    gate_up_warps: int
    down_warps: int

    def __str__(self) -> str:
        return f"{self.gate_up_warps}+{self.down_warps}warps"


def _layout_as_is(weight: Placement) -> Layout | None:
    """A copy of the weights would cost more than fusing saves."""
    experts, rows, columns = weight[0]
    operand = describe(*weight, (experts, rows, columns), transposable=False)
    return None if operand.copied_elements else operand.layout


def _propose(
    card: Card, slots: int, gate_up: Placement, down: Placement, dtype: torch.dtype
) -> Iterator[Plan]:
    experts, rows, hidden = gate_up[0]
    if experts > dispatch.MAX_EXPERTS:
        expected = f"hold at most {dispatch.MAX_EXPERTS} experts"
        raise bad_argument("moe_mlp", "gate_up_weight", expected, experts)
    if slots > dispatch.MAX_SLOTS:
        expected = f"have at most {dispatch.MAX_SLOTS} elements"
        raise bad_argument("moe_mlp", "expert_ids", expected, slots)
    inner, slot_bytes = rows // 2, slots * dtype.itemsize
    is_packed = dtype.itemsize == 2 and (inner | hidden) % ALIGNED_ELEMENTS == 0
    if is_packed and (layout := _layout_as_is(gate_up)):
        workspace = slot_bytes * (inner + hidden)
        if slots <= _STREAMED_ROWS * experts and (down_layout := _layout_as_is(down)):
            reason = "the experts have so few rows that only reading their weights takes time"
            busy, warps = min(slots, experts), partial(streamed.warps, card, grouped=True)
            teams = warps(busy * rows, hidden), warps(busy * hidden, inner)
            yield Plan("streamed", reason, StreamedLaunch(layout, down_layout, *teams), workspace)
        sides = (64, 128) if slots <= _FEW_ROWS * experts else (128, 64)
        for side in sides if card.is_hopper else ():
            stages = stages_within(card.shared_bytes, side, side)
            tiling = GateUpTiling(side, stages, card.multiprocessors, slots < side * experts)
            reason = "the first product gathers the tokens and applies the gate"
            shared_bytes = block_bytes(side, side, stages)
            yield Plan("fused", reason, FusedLaunch(layout, tiling), workspace, shared_bytes)
    reason = "it takes any card, dtype and layout"
    yield Plan("composed", reason, None, slot_bytes * (rows + max(inner, hidden)))


planner = Planner("moe_mlp", _propose)


def _has_no_products(gate_up: Tensor, expert_ids: Tensor, results: Gradients) -> bool:
    """If so, the results are filled with zeros."""
    if gate_up.numel() and expert_ids.numel():
        return False
    for result in results:
        if result is not None:
            result.zero_()
    return True


def _times_experts(order: Order, rows: Tensor, matrices: Tensor) -> Tensor:
    out = rows.new_empty(order.slots, matrices.shape[2])
    run_grouped(out, rows, matrices, order.ends, fills_tail=False)
    return out


def _gated_rows(
    device: int, order: Order, x: Tensor, gate_up: Tensor, kept: Tensor | None, plan: Plan
) -> Tensor:
    """silu(gates) * ups for each row. `kept` receives the gates and the ups."""
    _, rows, hidden = gate_up.shape
    inner = x.new_empty(order.slots, rows // 2)
    if plan.config is None:
        kept = x.new_empty(order.slots, rows) if kept is None else kept
        run_grouped(kept, dispatch.spread(device, order, x), gate_up.mT, order.ends)
        run_gate(inner, kept, None, "silu", None)
        return inner
    x, output, dtype = aligned_copy(x), (inner, kept, None, _SILU), DTYPE_CODES[x.dtype]
    if plan.algorithm == "streamed":
        factors = (x, hidden), order.tokens, order.groups, (gate_up, plan.config.gate_up), ABSENT
        sizes = rows // 2, hidden, plan.config.gate_up_warps
        launch("streamed_product", device, *factors, output, dtype, *sizes, False)
    else:
        layout, tiling = plan.config
        sizes = rows // 2, hidden, tiling
        launch("moe_gate_up_sm90", device, order, x, (gate_up, layout), output, dtype, *sizes)
    if kept is not None:
        dispatch.clear_unused(device, order, kept)
    return inner


def run_forward(
    outputs: tuple[Tensor, Tensor | None],
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    weights: Tensor,
    expert_ids: Tensor,
    keep: bool,
    algorithm: str | None,
) -> None:
    out, kept = outputs
    if _has_no_products(gate_up, expert_ids, (out, kept, None, None)):
        return
    device = x.get_device()
    plan = planner(
        device, algorithm, expert_ids.numel(), placement(gate_up), placement(down), x.dtype
    )
    order = dispatch.sort_slots(device, expert_ids, gate_up.shape[0])
    inner = _gated_rows(device, order, x, gate_up, kept, plan)
    if plan.algorithm == "streamed":
        results = x.new_empty(order.slots, x.shape[-1])
        factors = (inner, inner.shape[1]), None, order.groups, (down, plan.config.down), ABSENT
        output = (results, None, None, ACTIVATIONS[None].code), DTYPE_CODES[x.dtype]
        sizes = *down.shape[1:], plan.config.down_warps
        launch("streamed_product", device, *factors, *output, *sizes, True)
    else:
        results = _times_experts(order, inner, down.mT)
    dispatch.combine(device, order, results, weights, out)


def run_backward(
    gradients: Gradients,
    grad: Tensor,
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    weights: Tensor,
    expert_ids: Tensor,
    kept: Tensor | None,
    needs: list[bool],
) -> None:
    """The routing weights are applied between the products, where the rows are narrowest."""
    if _has_no_products(gate_up, expert_ids, gradients):
        return
    x_grad, gate_up_grad, down_grad, weights_grad = gradients
    device = x.get_device()
    plan = planner(device, None, expert_ids.numel(), placement(gate_up), placement(down), x.dtype)
    order = dispatch.sort_slots(device, expert_ids, gate_up.shape[0])
    if kept is None:  # A program exported without grad is being trained.
        kept = x.new_empty(order.slots, gate_up.shape[1])
        _gated_rows(device, order, x, gate_up, kept, plan)
    grads = dispatch.spread(device, order, grad)
    inner = _times_experts(order, grads, down)
    kept_grad = dispatch.through_gate(device, order, inner, kept, weights, weights_grad)
    if down_grad is not None:
        _weight_gradient(order, grads, inner, down_grad)
    del grads, inner
    if gate_up_grad is not None:
        _weight_gradient(order, kept_grad, dispatch.spread(device, order, x), gate_up_grad)
    if x_grad is not None:
        dispatch.combine(device, order, _times_experts(order, kept_grad, gate_up), None, x_grad)


def _weight_gradient(order: Order, grads: Tensor, inputs: Tensor, out: Tensor) -> None:
    if out.is_contiguous():
        run_grouped(out, grads.mT, inputs, order.ends)
    else:
        run_grouped(out.mT, inputs.mT, grads, order.ends)
