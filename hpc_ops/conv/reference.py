"""The three passes in stock torch. `padding` is top, left, bottom and right."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]


def _split(padding: Sequence[int]) -> tuple[list[int], list[int]]:
    """What both sides have, which is all that torch takes, and the rest in `F.pad`'s order."""
    top, left, bottom, right = padding
    if top == bottom and left == right:
        return [top, left], []
    rows, columns = min(top, bottom), min(left, right)
    return [rows, columns], [left - columns, right - columns, top - rows, bottom - rows]


def convolved(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    shared, rest = _split(padding)
    return torch.conv2d(
        F.pad(x, rest) if any(rest) else x, weight, bias, stride, shared, dilation, groups
    )


def gradients(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    wanted: Sequence[bool],
) -> Gradients:
    """Of the input, the weight and the bias. A tensor that none of them needs gives its shape."""
    shared, rest = _split(padding)
    x_grad, weight_grad, bias_grad = torch.ops.aten.convolution_backward.default(
        grad,
        F.pad(x, rest) if any(rest) else x,
        weight,
        [weight.shape[0]],
        stride,
        shared,
        dilation,
        False,
        [0, 0],
        groups,
        wanted,
    )
    if wanted[0] and any(rest):
        x_grad = F.pad(x_grad, [-amount for amount in rest])
    return (
        x_grad if wanted[0] else None,
        weight_grad if wanted[1] else None,
        bias_grad if wanted[2] else None,
    )
