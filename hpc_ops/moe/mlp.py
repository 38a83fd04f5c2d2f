"""`moe_mlp`: the SwiGLU experts of a mixture, from the tokens to their weighted sums."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from hpc_ops.moe.experts import Gradients, run_backward, run_forward
from hpc_ops.moe.mlp_reference import gradients_reference, reference
from hpc_ops.runtime.errors import bad_argument, check_dtype, check_shape
from hpc_ops.runtime.op import Gradient, Op
from hpc_ops.runtime.routing import FLOAT_DTYPES, lowered, public


def _check_arguments(
    x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, expert_ids: Tensor
) -> None:
    shape, x_shape, ids_shape = gate_up.shape, x.shape, expert_ids.shape
    if len(shape) != 3 or shape[0] == 0 or shape[1] % 2:
        expected = "have shape [experts, 2 * inner, hidden], with at least one expert"
        raise bad_argument("moe_mlp", "gate_up_weight", expected, list(shape))
    experts, rows, hidden = shape
    if not x_shape or x_shape[-1] != hidden:
        expected = f"end in size {hidden}, since `gate_up_weight` has shape {list(shape)}"
        raise bad_argument("moe_mlp", "x", expected, f"shape {list(x_shape)}")
    check_shape("moe_mlp", "down_weight", down, (experts, hidden, rows // 2))
    if not ids_shape or ids_shape[:-1] != x_shape[:-1]:
        expected = f"have a row for each token, since `x` has shape {list(x_shape)}"
        raise bad_argument("moe_mlp", "expert_ids", expected, f"shape {list(ids_shape)}")
    check_shape("moe_mlp", "weights", weights, ids_shape)
    check_dtype("moe_mlp", "expert_ids", expert_ids, torch.int64, torch.int32)


def _check_for_kernels(
    x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, expert_ids: Tensor
) -> None:
    _check_arguments(x, gate_up, down, weights, expert_ids)
    check_dtype("moe_mlp", "x", x, *FLOAT_DTYPES)
    check_dtype("moe_mlp", "gate_up_weight", gate_up, x.dtype)
    check_dtype("moe_mlp", "down_weight", down, x.dtype)
    check_dtype("moe_mlp", "weights", weights, *FLOAT_DTYPES)


def _outputs(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    weights: Tensor,
    expert_ids: Tensor,
    keep: bool,
    algorithm: str | None,
) -> tuple[Tensor, Tensor | None]:
    """The second is the gates and ups of the sorted slots, if `keep` asks for them."""
    _check_for_kernels(x, gate_up, down, weights, expert_ids)
    kept = x.new_empty(expert_ids.numel(), gate_up.shape[1]) if keep else None
    return x.new_empty(*x.shape), kept


def _gradients_outputs(
    grad: Tensor,
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    weights: Tensor,
    expert_ids: Tensor,
    kept: Tensor | None,
    needs: list[bool],
) -> Gradients:
    _check_for_kernels(x, gate_up, down, weights, expert_ids)
    check_dtype("moe_mlp_backward", "grad", grad, x.dtype)
    check_shape("moe_mlp_backward", "grad", grad, x.shape)
    if kept is not None:
        check_dtype("moe_mlp_backward", "kept", kept, x.dtype)
        check_shape("moe_mlp_backward", "kept", kept, (expert_ids.numel(), gate_up.shape[1]))
    needs_x, needs_gate_up, needs_down, needs_weights = needs
    return (
        x.new_empty(*x.shape) if needs_x else None,
        _in_same_order(gate_up) if needs_gate_up else None,
        _in_same_order(down) if needs_down else None,
        weights.new_empty(*weights.shape) if needs_weights else None,
    )


def _in_same_order(weight: Tensor) -> Tensor:
    """A gradient in the weight's own major order, or autograd would copy it into that."""
    order = (0, 1, 2) if weight.stride(-1) == 1 else (0, 2, 1)
    return torch.empty_permuted(weight.shape, order, dtype=weight.dtype, device=weight.device)


_gradients = Op(
    "moe_mlp_backward(Tensor grad, Tensor x, Tensor gate_up_weight, Tensor down_weight, "
    "Tensor weights, Tensor expert_ids, Tensor? kept, bool[4] needs)"
    " -> (Tensor?, Tensor?, Tensor?, Tensor?)",
    outputs=_gradients_outputs,
    kernel=run_backward,
    reference=gradients_reference,
)


def _save(ctx: Any, inputs: Any, outputs: tuple[Tensor, Tensor | None]) -> None:
    if outputs[1] is not None:
        ctx.mark_non_differentiable(outputs[1])
    ctx.save_for_backward(*inputs[:5], outputs[1])


def _backward(ctx: Any, grad: Tensor, _: None) -> tuple[Any, ...]:
    needs = list(ctx.needs_input_grad[:4])
    return *_gradients.in_backward(grad, *ctx.saved_tensors, needs), None, None, None


_mlp = Op(
    "moe_mlp(Tensor x, Tensor gate_up_weight, Tensor down_weight, Tensor weights, "
    "Tensor expert_ids, bool keep, str? algorithm) -> (Tensor, Tensor?)",
    outputs=_outputs,
    kernel=run_forward,
    reference=reference,
    gradient=Gradient(_save, _backward),
)


def _down_flops(down: torch.Size, expert_ids: torch.Size) -> int:
    """As if every id named an expert. The gate and the up projection each take as many again."""
    return 2 * expert_ids.numel() * down[1] * down[2]


@register_flop_formula(torch.ops.hpc_ops.moe_mlp)
def _flops(*args: Any, **_: Any) -> int:
    return 3 * _down_flops(args[2], args[4])


@register_flop_formula(torch.ops.hpc_ops.moe_mlp_backward)
def _gradients_flops(*args: Any, **_: Any) -> int:
    down, _weights, expert_ids, kept, (needs_x, needs_gate_up, needs_down, _needs) = args[3:8]
    doubles = (kept is None) + needs_x + needs_gate_up
    return int(1 + needs_down + 2 * doubles) * _down_flops(down, expert_ids)


def _stock(
    x: Tensor, gate_up_weight: Tensor, down_weight: Tensor, weights: Tensor, expert_ids: Tensor
) -> Tensor:
    _check_arguments(x, gate_up_weight, down_weight, weights, expert_ids)
    return reference(x, gate_up_weight, down_weight, weights, expert_ids, False, None)[0]


@public(_stock, algorithms=("composed", "fused"), specialists=("streamed",))
def moe_mlp(
    x: Tensor,
    gate_up_weight: Tensor,
    down_weight: Tensor,
    weights: Tensor,
    expert_ids: Tensor,
    *,
    algorithm: str | None = None,
) -> Tensor:
    """For each token, the weighted sum of its experts' `down(silu(gate(x)) * up(x))`.

    `x` is [..., H], `gate_up_weight` [E, 2I, H] with the gate rows first, and `down_weight`
    [E, H, I]. `weights` and `expert_ids` are [..., k], as `moe_route` returns them. An id outside
    0..E-1 contributes nothing. Autocast leaves `weights` alone.
    """
    x, gate_up, down = lowered(x, gate_up_weight, down_weight)
    keep = torch.is_grad_enabled() and (
        x.requires_grad or gate_up.requires_grad or down.requires_grad or weights.requires_grad
    )
    return _mlp(x, gate_up, down, weights, expert_ids, keep, algorithm)[0]
