"""The loss ops in stock torch, with the classes along any dimension."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Problem(NamedTuple):
    """The arguments that the forward and backward ops share."""

    x: Tensor
    target: Tensor
    weight: Tensor | None
    dim: int
    ignore_index: int
    smoothing: float
    reduction: str


def forward(problem: Problem, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    x, target, weight, dim, ignore_index, smoothing, reduction = problem
    logits, place = x.float(), min(x.dim() - 1, 1)
    loss = F.cross_entropy(
        logits.movedim(dim, place),
        target.float().movedim(dim, place) if target.is_floating_point() else target.long(),
        None if weight is None else weight.float(),
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=smoothing,
    )
    if x.numel() == 0:
        return loss.to(dtype), logits.new_zeros(1)
    peak = logits.amax(dim, keepdim=True)
    sums = (logits - peak).exp().sum(dim, keepdim=True)
    masses = _coefficients(problem).sum(dim, keepdim=True)
    summaries = torch.stack((peak, masses / sums), -1).flatten()
    return loss.to(dtype), torch.cat((summaries, _divisor(problem).view(1)))


def logits_gradient(grad: Tensor, problem: Problem) -> Tensor:
    x, target, dim = problem.x, problem.target, problem.dim
    coefficients = _coefficients(problem)
    scale = spread(grad, problem)
    if not target.is_floating_point():
        scale = scale.where(_is_counted(problem), 0)
    masses = coefficients.sum(dim, keepdim=True)
    return (scale * (masses * x.softmax(dim, torch.float32) - coefficients)).to(x.dtype)


def spread(grad: Tensor, problem: Problem) -> Tensor:
    """The gradient of each sample's loss, shaped to broadcast against the logits."""
    if problem.reduction == "none":
        return grad.float().unsqueeze(problem.dim)
    return grad.float() / _divisor(problem)


def along_classes(weight: Tensor, problem: Problem) -> Tensor:
    return weight.view(weight.shape[0], *[1] * (problem.x.dim() - 1 - problem.dim))


def smoothed(probabilities: Tensor, problem: Problem) -> Tensor:
    classes = max(problem.x.shape[problem.dim], 1)
    return probabilities.float() * (1 - problem.smoothing) + problem.smoothing / classes


def _labels(problem: Problem) -> Tensor:
    shape = list(problem.x.shape)
    shape[problem.dim] = 1
    return problem.target.long().reshape(shape)


def _is_counted(problem: Problem) -> Tensor:
    return _labels(problem) != problem.ignore_index


def _coefficients(problem: Problem) -> Tensor:
    """What multiplies each negated log-probability in its sample's loss."""
    x, target, weight = problem[:3]
    if not target.is_floating_point():
        classes = torch.arange(x.shape[problem.dim], device=x.device)
        target = along_classes(classes, problem) == _labels(problem)
    coefficients = smoothed(target, problem)
    return coefficients if weight is None else coefficients * along_classes(weight, problem)


def _divisor(problem: Problem) -> Tensor:
    x, target, weight = problem[:3]
    if problem.reduction != "mean":
        return x.new_ones((), dtype=torch.float32)
    if target.is_floating_point():
        return x.new_full((), x.numel() // max(x.shape[problem.dim], 1), dtype=torch.float32)
    counted = _is_counted(problem)
    if weight is None:
        return counted.sum().float()
    return weight.float()[_labels(problem).where(counted, 0)].where(counted, 0).sum()
