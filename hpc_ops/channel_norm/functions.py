"""BatchNorm and GroupNorm, with the residual sum and the activation after them."""

import torch
from torch import Tensor

from hpc_ops.channel_norm import reference
from hpc_ops.channel_norm.ops import Running, channel_norm, check_vector
from hpc_ops.channel_norm.planning import ALGORITHMS
from hpc_ops.elementwise import transpose_copy
from hpc_ops.runtime.errors import bad_argument, check_broadcasts
from hpc_ops.runtime.routing import is_traced, public, widening_of


@public(reference.batch_norm, algorithms=ALGORITHMS)
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
    algorithm: str | None = None,
) -> Tensor:
    """`activation(torch.nn.functional.batch_norm(input, ...) + residual)`."""
    if input.dim() == 1 and input.numel() == 0:  # torch lets this one through
        return reference.finish("batch_norm", input.clone(), residual, activation)
    _check_batch_norm(input, running_mean, running_var, training, eps)
    if input.dim() == 3 and _torch_calls_cudnn(input, weight, bias):
        input = input.contiguous()
    added, applied = _fusable("batch_norm", input, residual, activation)
    frozen = (None, None) if training else (running_mean, running_var)
    args = input, weight, bias, added, *frozen, None, eps, applied, algorithm
    if not training or running_mean is None or running_var is None or input.numel() == 0:
        out, _ = channel_norm(*args)
    elif _kernel_can_update(running_mean, running_var):
        out, _ = channel_norm(*args, Running(running_mean, running_var, momentum))
    else:
        out, statistics = channel_norm(*args)
        count = input.numel() // input.shape[1]
        _update(running_mean, statistics[0], momentum)
        _update(running_var, statistics[1] * (count / (count - 1)), momentum)
    if residual is not None and added is None:
        return reference.finish("batch_norm", out, residual, activation)
    return out


@public(reference.group_norm, algorithms=ALGORITHMS, autocast=widening_of("group_norm"))
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
    algorithm: str | None = None,
) -> Tensor:
    """`activation(torch.nn.functional.group_norm(input, ...) + residual)`.

    With either fusion the result keeps the input's memory format. Without, it has the format that
    torch gives it. `weight` and `bias` may have other dtypes than the input.
    """
    if not isinstance(num_groups, (int, torch.SymInt)):
        kind = type(num_groups).__name__
        raise bad_argument("group_norm", "num_groups", "be an int", kind, TypeError)
    if input.dim() >= 2 and input.numel() == num_groups and input.shape[1] == num_groups:
        expected = "have more than 1 value per channel"
        raise bad_argument("group_norm", "input", expected, list(input.shape), ValueError)
    added, applied = _fusable("group_norm", input, residual, activation)
    out: Tensor
    out, _ = channel_norm(
        input, weight, bias, added, None, None, num_groups, eps, applied, algorithm
    )
    if residual is not None and added is None:
        return reference.finish("group_norm", out, residual, activation)
    if residual is None and activation is None and out.is_cuda and not out.is_contiguous():
        # On a GPU torch's result is always contiguous, and callers may `view` it.
        return transpose_copy(out.movedim(1, -1).flatten(1, -2), 1, 2).view(out.shape)
    return out


def _fusable(
    op: str, x: Tensor, residual: Tensor | None, activation: str | None
) -> tuple[Tensor | None, str | None]:
    """The residual and the activation for the kernel: neither, if the sum has mixed dtypes."""
    if residual is None:
        return None, activation
    if residual.shape != x.shape:
        check_broadcasts(op, "residual", residual, x.shape)
        residual = residual.expand_as(x)
    return (residual, activation) if residual.dtype == x.dtype else (None, None)


def _check_batch_norm(
    x: Tensor, mean: Tensor | None, var: Tensor | None, training: bool, eps: float
) -> None:
    op = "batch_norm"
    if x.dim() < 2:
        raise bad_argument(op, "input", "have at least 2 dimensions", list(x.shape), IndexError)
    channels = x.shape[1]
    if training and x.numel() == channels and channels != 0:
        expected = "have more than 1 value per channel when training"
        raise bad_argument(op, "input", expected, list(x.shape), ValueError)
    if eps < 0 or (eps == 0 and training):
        raise bad_argument(op, "eps", "be positive", eps, ValueError)
    for argument, vector in (("running_mean", mean), ("running_var", var)):
        if vector is None:
            if not training:
                raise bad_argument(op, argument, "be a tensor in evaluation mode", None)
            if mean is not var:
                raise bad_argument(op, argument, "be a tensor, as the other is", None, ValueError)
            continue
        if training:
            check_vector(op, argument, vector, channels)
        if vector.requires_grad and torch.is_grad_enabled():
            raise bad_argument(op, argument, "need no gradient", "a tensor that requires grad")


def _torch_calls_cudnn(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> bool:
    """If so a transposed [N, C, L] gives a contiguous result, which callers may then `view`."""
    wide_parameters = weight is not None and bias is not None and weight.dtype == torch.float32
    return wide_parameters and x.dtype != torch.bfloat16


def _kernel_can_update(mean: Tensor, var: Tensor) -> bool:
    return not is_traced() and mean.is_cuda and mean.is_contiguous() and var.is_contiguous()


def _update(running: Tensor, batch: Tensor, momentum: float) -> None:
    running.copy_((1 - momentum) * running.float() + momentum * batch.view(running.shape))
