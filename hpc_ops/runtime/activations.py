"""The activations that kernels can fuse, by the names that `activation=` takes."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hpc_ops.runtime.errors import check_choice

aten = torch.ops.aten


class Activation(NamedTuple):
    # Its value in `Activation` of csrc/core/activation.h.
    code: int
    stock: Callable[[Tensor], Tensor]
    # (grad, saved) -> the input's gradient, in differentiable stock torch.
    stock_gradient: Callable[[Tensor, Tensor], Tensor]
    # Whether the gradient needs the input saved. If not, the output serves.
    saves_input: bool
    # The stock function again, writing into `out=`.
    stock_into: Callable[..., Tensor]


def _silu_gradient(grad: Tensor, x: Tensor) -> Tensor:
    # aten's silu_backward has no derivative.
    gate = torch.sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


def _relu_gradient(grad: Tensor, y: Tensor) -> Tensor:
    return aten.threshold_backward(grad, y, 0)


def _gelu(code: int, approximate: str) -> Activation:
    forward, gradient, into = (
        partial(function, approximate=approximate)
        for function in (F.gelu, aten.gelu_backward, aten.gelu.out)
    )
    return Activation(code, forward, gradient, True, into)


ACTIVATIONS = {
    None: Activation(0, lambda x: x, lambda grad, _: grad, False, lambda x, out: out.copy_(x)),
    "relu": Activation(1, F.relu, _relu_gradient, False, partial(torch.clamp_min, min=0)),
    "gelu": _gelu(2, "none"),
    "gelu_tanh": _gelu(3, "tanh"),
    "silu": Activation(4, F.silu, _silu_gradient, True, aten.silu.out),
    "sigmoid": Activation(5, torch.sigmoid, aten.sigmoid_backward, False, torch.sigmoid),
}


def activation_named(op: str, name: str | None) -> Activation:
    if name is not None:
        check_choice(op, "activation", name, tuple(ACTIVATIONS))
    return ACTIVATIONS[name]
