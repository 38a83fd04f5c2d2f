"""The op behind `gated_linear`. Where `up_weight` is None, `gate_weight` holds both."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from hpc_ops.elementwise.gating import GATES, gate_gradients, stock_gate
from hpc_ops.gemm.gated.plans import Outputs, run_gated
from hpc_ops.gemm.product import product, weight_gradient
from hpc_ops.runtime.errors import bad_argument, check_choice, check_dtype, check_shape
from hpc_ops.runtime.op import Gradient, Op
from hpc_ops.runtime.routing import FLOAT_DTYPES


def check_arguments(x: Tensor, gate: Tensor, up: Tensor | None, activation: str) -> None:
    check_choice("gated_linear", "activation", activation, GATES)
    shape = gate.shape
    if len(shape) != 2:
        raise bad_argument("gated_linear", "gate_weight", "be a matrix", f"shape {list(shape)}")
    if up is not None:
        check_shape("gated_linear", "up_weight", up, shape)
    elif shape[0] % 2:
        expected = "have an even number of rows when `up_weight` is None"
        raise bad_argument("gated_linear", "gate_weight", expected, f"shape {list(shape)}")
    if not x.dim() or x.shape[-1] != shape[1]:
        expected = f"end in size {shape[1]}, since `gate_weight` has shape {list(shape)}"
        raise bad_argument("gated_linear", "x", expected, f"shape {list(x.shape)}")


def _outputs(
    x: Tensor, gate: Tensor, up: Tensor | None, activation: str, keep: bool, algorithm: str | None
) -> Outputs:
    check_arguments(x, gate, up, activation)
    check_dtype("gated_linear", "x", x, *FLOAT_DTYPES)
    check_dtype("gated_linear", "gate_weight", gate, x.dtype)
    *rows, _ = x.shape
    width = gate.shape[0]
    if up is None:
        return x.new_empty(*rows, width // 2), x.new_empty(*rows, width) if keep else None, None
    check_dtype("gated_linear", "up_weight", up, x.dtype)
    out = x.new_empty(*rows, width)
    return (out, torch.empty_like(out), torch.empty_like(out)) if keep else (out, None, None)


def reference(
    x: Tensor, gate: Tensor, up: Tensor | None, activation: str, keep: bool, algorithm: str | None
) -> Outputs:
    gates, ups = F.linear(x, gate), None if up is None else F.linear(x, up)
    out = stock_gate(gates, ups, activation)
    return (out, gates, ups) if keep else (out, None, None)


def _save(ctx: Any, inputs: Any, outputs: Outputs) -> None:
    x, gate, up, ctx.activation, keep, _ = inputs
    ctx.strides = gate.stride(), None if up is None else up.stride()
    # Each factor serves only the other's gradient, so frozen weights keep no input alive.
    if keep and not any(ctx.needs_input_grad[1:3]):
        x = None
    if keep and not ctx.needs_input_grad[0]:
        gate = up = None
    ctx.save_for_backward(x, gate, up, *outputs[1:])


def _backward(ctx: Any, grad: Tensor | None, *kept_grads: Tensor | None) -> tuple[Any, ...]:
    x, gate, up, *kept = ctx.saved_tensors
    grads = list(kept_grads)  # Only double backward reaches the kept outputs.
    if grad is not None:
        if kept[0] is None:  # A program exported without grad is being trained.
            _, *kept = gated_product.in_backward(x, gate, up, ctx.activation, True, None)
        own = gate_gradients.in_backward(grad, *kept, ctx.activation, None)
        grads = [a if b is None else a + b for a, b in zip(own, grads, strict=True)]
    x_grad = None
    weight_grads: list[Tensor | None] = [None, None]
    for side, (weight, through) in enumerate(zip((gate, up), grads, strict=True)):
        if through is not None and ctx.needs_input_grad[0]:
            # The second product adds the first as its residual.
            rest = None, x_grad, 1.0, 1.0, None, False, None, None
            x_grad = product.in_backward(through, weight.mT, *rest)[0]
        if through is not None and ctx.needs_input_grad[1 + side]:
            weight_grads[side] = weight_gradient(through, x, ctx.strides[side], 1.0, None)
    return x_grad, *weight_grads, None, None, None


gated_product = Op(
    "gated_linear(Tensor x, Tensor gate_weight, Tensor? up_weight, str activation, bool keep, "
    "str? algorithm) -> (Tensor, Tensor?, Tensor?)",
    outputs=_outputs,
    kernel=run_gated,
    reference=reference,
    gradient=Gradient(_save, _backward),
)


@register_flop_formula(torch.ops.hpc_ops.gated_linear)
def _flops(x: torch.Size, gate: torch.Size, up: torch.Size | None, *_: Any, **__: Any) -> int:
    return 2 * x.numel() * gate[0] * (1 if up is None else 2)
