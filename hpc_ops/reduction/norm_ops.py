"""The norms' ops. None saves statistics: backward reads each row anyway, and measures it again."""

from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from hpc_ops.reduction import norm_reference
from hpc_ops.reduction.norm_plans import propose_backward, propose_forward
from hpc_ops.reduction.operands import dense_like, rows_in_phase, workspace
from hpc_ops.reduction.tiling import inherited
from hpc_ops.runtime.errors import bad_argument, check_dtype, check_shape
from hpc_ops.runtime.layout import DTYPE_CODES, aligned_copy
from hpc_ops.runtime.library import launch
from hpc_ops.runtime.op import Gradient, Op
from hpc_ops.runtime.planner import Planner
from hpc_ops.runtime.routing import FLOAT_DTYPES

_PARAMETERS = "Tensor? weight, Tensor? bias, int dims, float eps, str? algorithm"


def _check(
    op: str, x: Tensor, weight: Tensor | None, bias: Tensor | None, dims: int, centered: bool
) -> None:
    dtype, shape = x.dtype, x.shape
    if dtype not in DTYPE_CODES:
        check_dtype(op, "x", x, *FLOAT_DTYPES)
    if not 0 < dims <= len(shape):
        raise bad_argument(op, "dims", f"be from 1 to {len(shape)}", dims)
    row = (shape[-1],) if dims == 1 else shape[-dims:]  # Slicing a Size is slow.
    if weight is not None:
        check_shape(op, "weight", weight, row)
        if weight.dtype != dtype:
            check_dtype(op, "weight", weight, dtype, torch.float32)
    if bias is not None:
        if not centered:
            raise bad_argument(op, "bias", "be None", "a tensor")
        check_shape(op, "bias", bias, row)
        check_dtype(op, "bias", bias, *(dtype, torch.float32) if weight is None else [weight.dtype])


def _check_alike(op: str, argument: str, tensor: Tensor, x: Tensor) -> None:
    check_shape(op, argument, tensor, x.shape)
    check_dtype(op, argument, tensor, x.dtype)


def _launch_forward(
    planner: Planner,
    centered: bool,
    out: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    dims: int,
    eps: float,
    algorithm: str | None,
    residual: Tensor | None = None,
    total: Tensor | None = None,
) -> None:
    count = x.numel()
    if count == 0:
        return
    width = x.shape[-1] if dims == 1 else prod(x.shape[-dims:])
    device, dtype = x.get_device(), x.dtype
    parameter = bias if weight is None else weight
    mixed = parameter is not None and parameter.dtype != dtype
    operands = 1 if residual is None else 2
    plan = planner(device, algorithm, count // width, width, dtype.itemsize, operands, mixed)
    staged = plan.config.tiling.packs == 0
    if staged:
        x, residual = x.contiguous(), None if residual is None else residual.contiguous()
    launch(
        "norm_forward_staged" if staged else "norm_forward",
        device,
        rows_in_phase(x, dims, width),
        (None, 0) if residual is None else rows_in_phase(residual, dims, width),
        None if weight is None else aligned_copy(weight),
        None if bias is None else aligned_copy(bias),
        out,
        total,
        workspace(plan, x),
        DTYPE_CODES[dtype],
        mixed,
        centered,
        eps,
        1 / width,
        plan.config,
        plan.shared_bytes,
    )


def _backward_outputs(
    grad: Tensor,
    grad_total: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    dims: int,
    eps: float,
    centered: bool,
    weight_dtype: torch.dtype | None,
    bias_dtype: torch.dtype | None,
    algorithm: str | None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    _check("norm_backward", x, weight, None, dims, centered)
    if bias_dtype is not None and not centered:
        raise bad_argument("norm_backward", "bias_dtype", "be None for RMSNorm", bias_dtype)
    _check_alike("norm_backward", "grad", grad, x)
    if grad_total is not None:
        _check_alike("norm_backward", "grad_total", grad_total, x)
    shape = x.shape[-dims:]
    return (
        dense_like(x),
        None if weight_dtype is None else x.new_empty(size=shape, dtype=weight_dtype),
        None if bias_dtype is None else x.new_empty(size=shape, dtype=bias_dtype),
    )


_plan_backward = Planner("norm_backward", propose_backward)


def _launch_backward(
    outputs: tuple[Tensor, Tensor | None, Tensor | None],
    grad: Tensor,
    grad_total: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    dims: int,
    eps: float,
    centered: bool,
    weight_dtype: torch.dtype | None,
    bias_dtype: torch.dtype | None,
    algorithm: str | None,
) -> None:
    grad_x, grad_weight, grad_bias = outputs
    count = x.numel()
    if count == 0:
        for output in (grad_weight, grad_bias):
            if output is not None:
                output.zero_()
        return
    width = x.shape[-1] if dims == 1 else prod(x.shape[-dims:])
    device, dtype = x.get_device(), x.dtype
    operands = 2 if grad_total is None else 3
    sums = 0 if grad_weight is None and grad_bias is None else 1 + centered
    plan = _plan_backward(device, algorithm, count // width, width, dtype.itemsize, operands, sums)
    partials = sums * plan.config.teams * width
    exchange_bytes = plan.config.tiling.exchange_bytes
    launch(
        "norm_backward",
        device,
        rows_in_phase(x, dims, width),
        rows_in_phase(grad, dims, width),
        (None, 0) if grad_total is None else rows_in_phase(grad_total, dims, width),
        None if weight is None else aligned_copy(weight),
        grad_x,
        (grad_weight, DTYPE_CODES[weight_dtype or dtype]),
        (grad_bias, DTYPE_CODES[bias_dtype or dtype]),
        x.new_empty(exchange_bytes, dtype=torch.uint8) if exchange_bytes else None,
        x.new_empty(partials, dtype=torch.float32) if partials else None,
        DTYPE_CODES[dtype],
        weight is not None and weight.dtype != dtype,
        centered,
        eps,
        1 / width,
        plan.config,
        plan.shared_bytes,
    )


# A parameter's gradient is computed if its dtype is given.
norm_backward = Op(
    "norm_backward(Tensor grad, Tensor? grad_total, Tensor x, Tensor? weight, int dims, float eps, "
    "bool centered, ScalarType? weight_dtype, ScalarType? bias_dtype, str? algorithm) "
    "-> (Tensor, Tensor?, Tensor?)",
    outputs=_backward_outputs,
    kernel=_launch_backward,
    reference=norm_reference.backward,
)


def _save(ctx: Any, inputs: tuple[Any, ...], _: Any = None) -> None:
    normalized, weight, bias, dims, eps, algorithm = inputs
    ctx.save_for_backward(normalized, weight)
    ctx.constants = dims, eps, None if bias is None else bias.dtype, algorithm


def _gradients(
    ctx: Any, centered: bool, grad: Tensor, grad_total: Tensor | None, needs: tuple[bool, ...]
) -> Any:
    """The gradients of the normalised tensor, weight and bias. `needs` starts at the weight."""
    x, weight = ctx.saved_tensors
    dims, eps, bias_dtype, algorithm = ctx.constants
    dtypes = weight.dtype if needs[0] else None, bias_dtype if needs[1] else None
    return norm_backward.in_backward(
        grad, grad_total, x, weight, dims, eps, centered, *dtypes, inherited(algorithm)
    )


def _define_norm(name: str, centered: bool) -> Op:
    def outputs(
        x: Tensor, weight: Tensor | None, bias: Tensor | None, dims: int, *_: Any
    ) -> Tensor:
        _check(name, x, weight, bias, dims, centered)
        return dense_like(x)

    def reference(x: Tensor, weight: Any, bias: Any, dims: int, eps: float, _: Any) -> Tensor:
        return norm_reference.forward(x, weight, bias, dims, eps, centered)

    def backward(ctx: Any, grad: Tensor) -> Any:
        return *_gradients(ctx, centered, grad, None, ctx.needs_input_grad[1:]), None, None, None

    return Op(
        f"{name}(Tensor x, {_PARAMETERS}) -> Tensor",
        outputs=outputs,
        kernel=partial(_launch_forward, Planner(name, propose_forward), centered),
        reference=reference,
        gradient=Gradient(_save, backward),
    )


def _define_add_norm(name: str, centered: bool) -> Op:
    planner = Planner(name, propose_forward)

    def outputs(
        x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, dims: int, *_: Any
    ) -> tuple[Tensor, Tensor]:
        _check(name, x, weight, bias, dims, centered)
        _check_alike(name, "residual", residual, x)
        return dense_like(x), dense_like(x)

    def kernel(outputs: tuple[Tensor, Tensor], x: Tensor, residual: Tensor, *rest: Any) -> None:
        weight, bias, dims, eps, algorithm = rest
        out, total = outputs
        _launch_forward(
            planner, centered, out, x, weight, bias, dims, eps, algorithm, residual, total
        )

    def reference(x: Tensor, residual: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        weight, bias, dims, eps, _ = rest
        total = x + residual
        return norm_reference.forward(total, weight, bias, dims, eps, centered), total

    def backward(ctx: Any, grad: Tensor | None, grad_total: Tensor | None) -> Any:
        if grad is None:
            return grad_total, grad_total, None, None, None, None, None
        grads = _gradients(ctx, centered, grad, grad_total, ctx.needs_input_grad[2:])
        return grads[0], *grads, None, None, None

    return Op(
        f"{name}(Tensor x, Tensor residual, {_PARAMETERS}) -> (Tensor, Tensor)",
        outputs=outputs,
        kernel=kernel,
        reference=reference,
        gradient=Gradient(
            lambda ctx, inputs, output: _save(ctx, (output[1], *inputs[2:])), backward
        ),
    )


layer_norm = _define_norm("layer_norm", centered=True)
rms_norm = _define_norm("rms_norm", centered=False)
add_layer_norm = _define_add_norm("add_layer_norm", centered=True)
add_rms_norm = _define_add_norm("add_rms_norm", centered=False)
