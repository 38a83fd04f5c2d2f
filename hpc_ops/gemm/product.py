"""The op behind every dense product and both of its gradients:

    activation(alpha * input @ weight.mT + bias + beta * residual)

`weight` is [N, K] under an `input` of [..., K], or [B, N, K] under one of [B, M, K].
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from hpc_ops.gemm.epilogue_gradient import epilogue_gradient
from hpc_ops.gemm.execution import run_product
from hpc_ops.gemm.planning import for_other_shapes
from hpc_ops.runtime.activations import ACTIVATIONS, activation_named
from hpc_ops.runtime.errors import bad_argument, check_dtype, check_shape
from hpc_ops.runtime.op import Gradient, Op

# The second is the activation's input, if `keep` asks for it.
Outputs = tuple[Tensor, Tensor | None]


def _outputs(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    alpha: float,
    beta: float,
    activation: str | None,
    keep: bool,
    out_dtype: torch.dtype | None,
    algorithm: str | None,
) -> Outputs:
    shape, weight_shape, dtype = [*x.shape], weight.shape, x.dtype
    if len(weight_shape) != 2 and not (
        len(weight_shape) == len(shape) == 3 and weight_shape[0] == shape[0]
    ):
        expected = f"be a matrix, or one for each matrix in {shape}"
        raise bad_argument("linear", "weight", expected, f"shape {list(weight_shape)}")
    if not shape or shape[-1] != weight_shape[-1]:
        expected = f"end in size {weight_shape[-1]}, since `weight` has shape {list(weight_shape)}"
        raise bad_argument("linear", "input", expected, f"shape {shape}")
    check_dtype("linear", "weight", weight, dtype)
    shape[-1] = weight_shape[-2]
    if out_dtype is not None:
        if out_dtype not in (dtype, torch.float32):
            raise bad_argument("linear", "out_dtype", f"be {dtype} or torch.float32", out_dtype)
        dtype = out_dtype
    if bias is not None:
        check_dtype("linear", "bias", bias, dtype)
        check_shape("linear", "bias", bias, (shape[-1],))
    if residual is not None:
        check_dtype("linear", "residual", residual, dtype)
        check_shape("linear", "residual", residual, tuple(shape))
    if activation is not None:
        activation_named("linear", activation)
    elif keep:
        raise bad_argument("linear", "keep", "be False where there is no activation", keep)
    # torch parses separate sizes in half the time of a sequence.
    out = x.new_empty(*shape) if out_dtype is None else x.new_empty(*shape, dtype=dtype)
    return out, torch.empty_like(out) if keep else None


def _reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    alpha: float,
    beta: float,
    activation: str | None,
    keep: bool,
    out_dtype: torch.dtype | None,
    algorithm: str | None,
) -> Outputs:
    if bias is None and residual is None and alpha == 1 and out_dtype is None:
        total = x @ weight.mT
    else:
        # One rounding, as in the kernel.
        wide = torch.promote_types(x.dtype, torch.float32)
        total = alpha * (x.to(wide) @ weight.mT.to(wide))
        if bias is not None:
            total = total + bias
        if residual is not None and beta != 0:
            total = torch.add(total, residual, alpha=beta)
        total = total.to(out_dtype or x.dtype)
    return ACTIVATIONS[activation].stock(total), total if keep else None


def _save(ctx: Any, inputs: Any, outputs: Outputs) -> None:
    x, weight, bias, residual, alpha, beta, activation, keep, out_dtype, algorithm = inputs
    ctx.constants = alpha, beta, activation, x.dtype, out_dtype, algorithm, weight.stride()
    if activation is None:
        activation_needs = None
    elif not ACTIVATIONS[activation].saves_input:
        activation_needs = outputs[0]
    elif keep:
        activation_needs = outputs[1]
    else:
        # A program exported without grad is being trained: backward redoes the product.
        ctx.save_for_backward(x, weight, None, bias, residual)
        return
    # Each factor serves only the other's gradient, so a frozen weight keeps no input alive.
    needs = ctx.needs_input_grad
    ctx.save_for_backward(x if needs[1] else None, weight if needs[0] else None, activation_needs)


def _backward(ctx: Any, grad: Tensor | None, kept_grad: Tensor | None) -> tuple[Any, ...]:
    x, weight, saved, *addends = ctx.saved_tensors
    needs_x, needs_weight, needs_bias, needs_residual = ctx.needs_input_grad[:4]
    alpha, beta, activation, dtype, out_dtype, algorithm, weight_strides = ctx.constants
    algorithm = for_other_shapes(algorithm)
    if addends:
        unactivated = *addends, alpha, beta, None, False, out_dtype
        saved, _ = product.in_backward(x, weight, *unactivated, algorithm)
    grad, bias_grad = _before_activation(grad, kept_grad, saved, activation, needs_bias)
    residual_grad = (grad if beta == 1 else grad * beta) if needs_residual else None
    if out_dtype is not None:
        grad = grad.to(dtype)
    x_grad = _times_transposed(grad, weight.mT, alpha, algorithm) if needs_x else None
    weight_grad = (
        weight_gradient(grad, x, weight_strides, alpha, algorithm) if needs_weight else None
    )
    return x_grad, weight_grad, bias_grad, residual_grad, None, None, None, None, None, None


def _times_transposed(left: Tensor, right: Tensor, alpha: float, algorithm: str | None) -> Tensor:
    return product.in_backward(left, right, None, None, alpha, 1.0, None, False, None, algorithm)[0]


def weight_gradient(
    grad: Tensor, x: Tensor, strides: Sequence[int], alpha: float, algorithm: str | None
) -> Tensor:
    """In the order of the weight's `strides`, or autograd would copy it into that."""
    batched = len(strides) == 3
    left, right = (grad.mT, x.mT) if batched else (_as_matrix(grad).mT, _as_matrix(x).mT)
    if strides[-1] != 1:
        return _times_transposed(right, left, alpha, algorithm).mT
    return _times_transposed(left, right, alpha, algorithm)


def _before_activation(
    grad: Any, kept_grad: Tensor | None, saved: Tensor | None, activation: str | None, sums: bool
) -> tuple[Tensor, Tensor | None]:
    """The gradient of the activation's input and, if `sums`, its column sums."""
    if kept_grad is not None:  # Only double backward reaches the kept output.
        if grad is not None:
            kept_grad = kept_grad + _before_activation(grad, None, saved, activation, False)[0]
        grad, saved, activation = kept_grad, None, None
    if activation is None and not sums:
        return grad, None
    through, column_sums = epilogue_gradient.in_backward(grad, saved, activation, sums)
    return grad if through is None else through, column_sums


def _as_matrix(tensor: Tensor) -> Tensor:
    *rows, width = tensor.shape
    return tensor if len(rows) == 1 else tensor.reshape(math.prod(rows), width)


product = Op(
    "linear(Tensor input, Tensor weight, Tensor? bias, Tensor? residual, float alpha, float beta, "
    "str? activation, bool keep, ScalarType? out_dtype, str? algorithm) -> (Tensor, Tensor?)",
    outputs=_outputs,
    kernel=run_product,
    reference=_reference,
    gradient=Gradient(_save, _backward),
)


@register_flop_formula(torch.ops.hpc_ops.linear)
def _flops(x_shape: torch.Size, weight_shape: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * x_shape.numel() * weight_shape[-2]
