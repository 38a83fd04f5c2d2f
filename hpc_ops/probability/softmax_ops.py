"""The ops of softmax and log_softmax. Backward needs only their output."""

from typing import Any

import torch
from torch import Tensor

from hpc_ops.probability.operands import Samples, check_dim
from hpc_ops.probability.plans import propose_softmax
from hpc_ops.reduction.operands import dense_like, workspace
from hpc_ops.reduction.tiling import inherited
from hpc_ops.runtime.errors import check_dtype, check_shape
from hpc_ops.runtime.layout import DTYPE_CODES
from hpc_ops.runtime.library import launch
from hpc_ops.runtime.op import Gradient, Op
from hpc_ops.runtime.planner import Planner
from hpc_ops.runtime.routing import FLOAT_DTYPES


def _backward_outputs(
    grad: Tensor, out: Tensor, dim: int, log: bool, dtype: torch.dtype, algorithm: str | None
) -> Tensor:
    grad_x = out.new_empty(size=out.shape, dtype=dtype)
    check_dtype("softmax_backward", "dtype", grad_x, *FLOAT_DTYPES)
    check_dtype("softmax_backward", "out", out, dtype, torch.float32)
    check_dtype("softmax_backward", "grad", grad, out.dtype)
    check_shape("softmax_backward", "grad", grad, out.shape)
    check_dim("softmax_backward", dim, out)
    return grad_x


_plan_backward = Planner("softmax_backward", propose_softmax)


def _launch_backward(
    grad_x: Tensor,
    grad: Tensor,
    out: Tensor,
    dim: int,
    log: bool,
    dtype: torch.dtype,
    algorithm: str | None,
) -> None:
    if out.numel() == 0:
        return
    device, samples = out.get_device(), Samples(out, dim)
    plan = _plan_backward(
        device, algorithm, samples.outer, samples.length, samples.inner, out.itemsize, 2
    )
    launch(
        "softmax_backward",
        device,
        samples.rows(grad, plan),
        samples.rows(out, plan),
        grad_x,
        workspace(plan, out),
        DTYPE_CODES[dtype],
        out.dtype != dtype,
        log,
        plan.config,
    )


def _backward_reference(
    grad: Tensor, out: Tensor, dim: int, log: bool, dtype: torch.dtype, algorithm: str | None
) -> Tensor:
    grad, out = grad.float(), out.float()
    if log:
        return (grad - out.exp() * grad.sum(dim, keepdim=True)).to(dtype)
    return (out * (grad - (grad * out).sum(dim, keepdim=True))).to(dtype)


# `dtype` is the input's, and so its gradient's.
softmax_backward = Op(
    "softmax_backward(Tensor grad, Tensor out, int dim, bool log, ScalarType dtype, "
    "str? algorithm) -> Tensor",
    outputs=_backward_outputs,
    kernel=_launch_backward,
    reference=_backward_reference,
)


def _define(name: str, log: bool) -> Op:
    planner = Planner(name, propose_softmax)

    def outputs(x: Tensor, dim: int, widen: bool, algorithm: str | None) -> Tensor:
        if x.dtype not in DTYPE_CODES:
            check_dtype(name, "x", x, *FLOAT_DTYPES)
        if dim != -1:
            check_dim(name, dim, x)
        return x.new_empty(size=x.shape, dtype=torch.float32) if widen else dense_like(x)

    def kernel(out: Tensor, x: Tensor, dim: int, widen: bool, algorithm: str | None) -> None:
        if x.numel() == 0:
            return
        device, samples = x.get_device(), Samples(x, dim)
        plan = planner(
            device, algorithm, samples.outer, samples.length, samples.inner, out.itemsize, 1
        )
        launch(
            "softmax_forward",
            device,
            samples.rows(x, plan),
            out,
            workspace(plan, x),
            DTYPE_CODES[x.dtype],
            widen,
            log,
            plan.config,
        )

    def reference(x: Tensor, dim: int, widen: bool, algorithm: str | None) -> Tensor:
        function = torch.log_softmax if log else torch.softmax
        return function(x, dim, torch.float32 if widen else x.dtype)

    def save(ctx: Any, inputs: tuple[Any, ...], out: Tensor) -> None:
        x, dim, _, algorithm = inputs
        ctx.save_for_backward(out)
        ctx.constants = dim, log, x.dtype, inherited(algorithm)

    def backward(ctx: Any, grad: Tensor) -> Any:
        grad_x = softmax_backward.in_backward(grad, *ctx.saved_tensors, *ctx.constants)
        return grad_x, None, None, None

    return Op(
        f"{name}(Tensor x, int dim, bool widen, str? algorithm) -> Tensor",
        outputs=outputs,
        kernel=kernel,
        reference=reference,
        gradient=Gradient(save, backward),
    )


# With `widen`, the result is fp32.
softmax = _define("softmax", log=False)
log_softmax = _define("log_softmax", log=True)
