"""The norms in stock torch: as users would write them, and as the ops compute them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hpc_ops.runtime.activations import ACTIVATIONS, activation_named


def finish(op: str, normed: Tensor, residual: Tensor | None, activation: str | None) -> Tensor:
    return activation_named(op, activation).stock(normed if residual is None else normed + residual)


def batch_norm(
    *args: Any, residual: Tensor | None = None, activation: str | None = None, **kwargs: Any
) -> Tensor:
    return finish("batch_norm", F.batch_norm(*args, **kwargs), residual, activation)


def group_norm(
    *args: Any, residual: Tensor | None = None, activation: str | None = None, **kwargs: Any
) -> Tensor:
    return finish("group_norm", F.group_norm(*args, **kwargs), residual, activation)


def forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    mean: Tensor | None,
    var: Tensor | None,
    groups: int | None,
    eps: float,
    activation: str | None,
    *_launch_options: Any,
) -> tuple[Tensor, Tensor]:
    given = None if mean is None or var is None else (mean.float(), var.float())
    normed, _, statistics = _normalize(x, given, groups, eps)
    out = ACTIVATIONS[activation].stock(_affine(normed, weight, bias, residual))
    return out.to(x.dtype), statistics


def backward(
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
    # Measured again, so that a second derivative sees how the statistics depend on x.
    normed, scale, _ = _normalize(x, (*statistics,) if frozen else None, groups, eps)
    kind = ACTIVATIONS[activation]
    before = _affine(normed, weight, bias, residual)
    grad = kind.stock_gradient(grad.float(), before if kind.saves_input else kind.stock(before))
    inner = _grouped(_affine(grad, weight, None, None), groups)
    if not frozen:
        unit = _grouped(normed, groups)
        inner = inner - inner.mean(1, True) - unit * (inner * unit).mean(1, True)
    return (
        _ungrouped(inner * scale, x, groups).to(x.dtype),
        _channel_sums(grad * normed, weight) if needs_weight else None,
        _channel_sums(grad, bias) if needs_bias else None,
        None if residual is None else grad.to(x.dtype),
    )


def _grouped(x: Tensor, groups: int | None) -> Tensor:
    """A row for each group."""
    if groups is None:
        return x.transpose(0, 1).flatten(1)
    return x.reshape(x.shape[0] * groups, x.shape[1:].numel() // groups)


def _ungrouped(rows: Tensor, x: Tensor, groups: int | None) -> Tensor:
    if groups is None:
        return rows.reshape(x.transpose(0, 1).shape).transpose(0, 1)
    return rows.reshape(x.shape)


def _normalize(
    x: Tensor, given: tuple[Tensor, ...] | None, groups: int | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The normalized values in fp32, each group's factor as a column, and the statistics."""
    rows = _grouped(x.float(), groups)
    mean = rows.mean(1) if given is None else given[0].flatten()
    centered = rows - mean[:, None]
    var = centered.square().mean(1) if given is None else given[1].flatten()
    scale = torch.rsqrt(var + eps)[:, None]
    return _ungrouped(centered * scale, x, groups), scale, torch.stack((mean, var))


def _affine(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None
) -> Tensor:
    shape = (x.shape[1], *[1] * (x.dim() - 2))
    if weight is not None:
        x = x * weight.reshape(shape)
    if bias is not None:
        x = x + bias.reshape(shape)
    return x if residual is None else x + residual


def _channel_sums(values: Tensor, like: Tensor | None) -> Tensor:
    assert like is not None
    return _grouped(values, None).sum(1).reshape(like.shape).to(like.dtype)
