"""The public function, and its formula in stock torch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from hpc_ops.loss import ops, strategies
from hpc_ops.loss.problem import NAME, Problem, check_softcap, soft_capped
from hpc_ops.loss.strategies import ALGORITHMS
from hpc_ops.runtime.errors import bad_argument
from hpc_ops.runtime.routing import public


def _flattened(input: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """As [tokens, hidden] and [tokens]."""
    if not isinstance(target, Tensor):
        raise bad_argument(NAME, "target", "be a tensor", type(target).__name__, TypeError)
    if input.dim() == 0:
        raise bad_argument(NAME, "input", "have at least 1 dimension", "a scalar")
    if target.shape != input.shape[:-1]:
        expected = f"have shape {list(input.shape[:-1])}, a class for each row of `input`"
        raise bad_argument(NAME, "target", expected, list(target.shape), ValueError)
    if input.dim() == 2:
        return input, target
    tokens = math.prod(target.shape)
    return input.reshape(tokens, input.shape[-1]), target.reshape(tokens)


def _stock(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    check_softcap(softcap)
    x, labels = _flattened(input, target)
    loss = F.cross_entropy(
        soft_capped(F.linear(x, weight, bias), softcap),
        labels,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )
    return loss.view(target.shape) if reduction == "none" else loss


@public(_stock, algorithms=ALGORITHMS[:1], specialists=ALGORITHMS[1:], autocast="lower")
def linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    algorithm: str | None = None,
) -> Tensor:
    """`F.cross_entropy(F.linear(input, weight, bias), target)`, in bounded memory.

    `input` is [..., hidden], `weight` is [classes, hidden], and `target` holds a class for each
    row of `input`. With `softcap`, the logits are `softcap * tanh(logits / softcap)`.
    """
    x, labels = _flattened(input, target)
    wanted = [
        torch.is_grad_enabled() and tensor is not None and tensor.requires_grad
        for tensor in (x, weight, bias)
    ]
    dtype = torch.float32 if torch.is_autocast_enabled(x.device.type) else x.dtype
    # torch takes a negative smoothing for none.
    smoothing = 0.0 if label_smoothing < 0 else label_smoothing
    problem = Problem(x, weight, bias, labels, ignore_index, smoothing, softcap, reduction, wanted)
    loss = ops.forward(*problem, dtype, strategies.choose(problem, algorithm))[0]
    return loss.view(target.shape) if reduction == "none" else loss
