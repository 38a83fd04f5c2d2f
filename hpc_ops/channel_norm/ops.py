"""One op for both norms, and one for their gradients. `groups` is None for BatchNorm."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpc_ops.channel_norm import reference
from hpc_ops.channel_norm.planning import coarse, propose
from hpc_ops.channel_norm.tiling import BACKWARD, FORWARD, Pass, Problem
from hpc_ops.channel_norm.view import View, conformed, dense_like, view_of
from hpc_ops.runtime.activations import ACTIVATIONS, activation_named
from hpc_ops.runtime.errors import bad_argument, check_dtype, check_shape
from hpc_ops.runtime.layout import DTYPE_CODES
from hpc_ops.runtime.library import launch
from hpc_ops.runtime.op import Gradient, Op
from hpc_ops.runtime.planner import Planner, without_config
from hpc_ops.runtime.routing import FLOAT_DTYPES

_ABSENT = (None, 0)
_PLANNERS = {
    (op, kernel): Planner(op + suffix, propose)
    for op in ("batch_norm", "group_norm")
    for kernel, suffix in ((FORWARD, ""), (BACKWARD, "_backward"))
}


class Running(NamedTuple):
    """Contiguous running statistics for the kernel to update.

    An op that has a gradient may write no argument, so the schema lacks this one. Only a direct
    call can pass it, last, which saves the launches of a separate update.
    """

    mean: Tensor | None = None
    var: Tensor | None = None
    momentum: float = 0.0


_NOT_TRACKED = Running()


def check_vector(op: str, argument: str, vector: Tensor | None, channels: int) -> None:
    if vector is None:
        return
    if vector.numel() != channels or (op == "group_norm" and vector.dim() != 1):
        check_shape(op, argument, vector, (channels,))
    if vector.dtype not in DTYPE_CODES:
        check_dtype(op, argument, vector, *FLOAT_DTYPES)


def _name(groups: int | None) -> str:
    return "batch_norm" if groups is None else "group_norm"


def _check_alike(op: str, argument: str, tensor: Tensor, x: Tensor) -> None:
    check_shape(op, argument, tensor, x.shape)
    check_dtype(op, argument, tensor, x.dtype)


def _check(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    groups: int | None,
    activation: str | None,
) -> tuple[int, int]:
    """Returns the shape of the statistics: the means, and the biased variances."""
    op, shape = _name(groups), x.shape
    if x.dtype not in DTYPE_CODES:
        check_dtype(op, "input", x, *FLOAT_DTYPES)
    if len(shape) < 2:
        raise bad_argument(op, "input", "have at least 2 dimensions", list(shape))
    channels = shape[1]
    if groups is not None and (groups <= 0 or channels % groups != 0):
        raise bad_argument(op, "num_groups", f"be a positive divisor of {channels}", groups)
    check_vector(op, "weight", weight, channels)
    check_vector(op, "bias", bias, channels)
    if residual is not None:
        _check_alike(op, "residual", residual, x)
    if activation is not None:
        activation_named(op, activation)
    return 2, channels if groups is None else shape[0] * groups


def _vector(tensor: Tensor | None) -> tuple[Tensor | None, int]:
    return _ABSENT if tensor is None else (tensor.contiguous(), DTYPE_CODES[tensor.dtype])


@lru_cache(1024)
def _describe(
    shape: torch.Size,
    contiguous: bool,
    groups: int | None,
    dtype: torch.dtype,
    kernel: Pass,
    has_residual: bool,
    frozen: bool,
) -> tuple[Planner, View, Problem]:
    view = view_of(shape, contiguous, groups)
    problem = Problem(coarse(view), dtype.itemsize, kernel, has_residual, frozen)
    return _PLANNERS[_name(groups), kernel], view, problem


def _common_fields(
    kernel: Pass,
    dense: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    statistics: Tensor,
    groups: int | None,
    eps: float,
    activation: str | None,
    frozen: bool,
    algorithm: str | None,
) -> tuple[Any, ...]:
    """Plans the call, and gives `Norm` of csrc/channel_norm/channel_norm.h."""
    dtype, added = x.dtype, residual is not None
    described = _describe(x.shape, dense.is_contiguous(), groups, dtype, kernel, added, frozen)
    planner, view, problem = described
    plan = planner(x.get_device(), algorithm, problem)
    return (
        conformed(x, dense),
        None if residual is None else conformed(residual, dense),
        _vector(weight),
        _vector(bias),
        statistics,
        x.new_empty(plan.workspace_bytes, dtype=torch.uint8) if plan.workspace_bytes else None,
        DTYPE_CODES[dtype],
        ACTIVATIONS[activation].code,
        eps,
        frozen,
        view,
        plan.config,
        plan.shared_bytes,
    )


def _forward_outputs(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    mean: Tensor | None,
    var: Tensor | None,
    groups: int | None,
    eps: float,
    activation: str | None,
    *_: Any,
) -> tuple[Tensor, Tensor]:
    shape = _check(x, weight, bias, residual, groups, activation)
    if mean is not None or var is not None:
        if mean is None or var is None or groups is not None:
            expected = "come with `var`, and without `groups`"
            raise bad_argument("channel_norm", "mean", expected, "another combination")
        check_vector("batch_norm", "running_mean", mean, shape[1])
        check_vector("batch_norm", "running_var", var, shape[1])
    return dense_like(x), x.new_empty(size=shape, dtype=torch.float32)


def _launch_forward(
    outputs: tuple[Tensor, Tensor],
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    mean: Tensor | None,
    var: Tensor | None,
    groups: int | None,
    eps: float,
    activation: str | None,
    algorithm: str | None,
    running: Running = _NOT_TRACKED,
) -> None:
    out, statistics = outputs
    if x.numel() == 0:
        statistics.zero_()
        return
    frozen = mean is not None
    if not frozen:
        mean, var = running.mean, running.var
    options = groups, eps, activation, frozen, algorithm
    norm = _common_fields(FORWARD, out, x, weight, bias, residual, statistics, *options)
    device = x.get_device()
    launch("channel_norm_forward", device, norm, out, _vector(mean), _vector(var), running.momentum)


def _backward_outputs(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    statistics: Tensor,
    groups: int | None,
    eps: float,
    activation: str | None,
    frozen: bool,
    needs_weight: bool,
    needs_bias: bool,
    algorithm: str | None,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    op, shape = "channel_norm_backward", _check(x, weight, bias, residual, groups, activation)
    _check_alike(op, "grad", grad, x)
    check_shape(op, "statistics", statistics, shape)
    check_dtype(op, "statistics", statistics, torch.float32)
    return (
        dense_like(x),
        weight.new_empty(size=weight.shape) if needs_weight and weight is not None else None,
        bias.new_empty(size=bias.shape) if needs_bias and bias is not None else None,
        None if residual is None else dense_like(x),
    )


def _launch_backward(
    outputs: tuple[Tensor, Tensor | None, Tensor | None, Tensor | None],
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    statistics: Tensor,
    groups: int | None,
    eps: float,
    activation: str | None,
    frozen: bool,
    needs_weight: bool,
    needs_bias: bool,
    algorithm: str | None,
) -> None:
    grad_x, grad_weight, grad_bias, grad_residual = outputs
    if x.numel() == 0:
        for output in (grad_weight, grad_bias):
            if output is not None:
                output.zero_()
        return
    inputs = x, weight, bias, residual, statistics.contiguous()
    launch(
        "channel_norm_backward",
        x.get_device(),
        _common_fields(BACKWARD, grad_x, *inputs, groups, eps, activation, frozen, algorithm),
        conformed(grad, grad_x),
        grad_x,
        grad_residual,
        _vector(grad_weight),
        _vector(grad_bias),
    )


channel_norm_backward = Op(
    "channel_norm_backward(Tensor grad, Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, "
    "Tensor statistics, SymInt? groups, float eps, str? activation, bool frozen, "
    "bool needs_weight, bool needs_bias, str? algorithm) -> (Tensor, Tensor?, Tensor?, Tensor?)",
    outputs=_backward_outputs,
    kernel=_launch_backward,
    reference=reference.backward,
)


def _save(ctx: Any, inputs: tuple[Any, ...], outputs: tuple[Tensor, Tensor]) -> None:
    x, weight, bias, residual, mean, _, groups, eps, activation, algorithm = inputs[:10]
    ctx.mark_non_differentiable(outputs[1])
    # Without an activation, the residual's gradient is the incoming one.
    ctx.save_for_backward(x, weight, bias, residual if activation else None, outputs[1])
    ctx.options = groups, eps, activation, mean is not None
    ctx.algorithm = without_config(algorithm)


def _backward(ctx: Any, grad: Tensor, _: Tensor | None) -> Any:
    needs = ctx.needs_input_grad
    *grads, grad_residual = channel_norm_backward.in_backward(
        grad, *ctx.saved_tensors, *ctx.options, needs[1], needs[2], ctx.algorithm
    )
    if grad_residual is None and needs[3]:
        grad_residual = grad
    return *grads, grad_residual, *[None] * (len(needs) - 4)


# With `mean` and `var` it uses those, as constants, in place of the batch's.
channel_norm = Op(
    "channel_norm(Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? mean, "
    "Tensor? var, SymInt? groups, float eps, str? activation, str? algorithm) -> (Tensor, Tensor)",
    outputs=_forward_outputs,
    kernel=_launch_forward,
    reference=reference.forward,
    gradient=Gradient(_save, _backward),
)
