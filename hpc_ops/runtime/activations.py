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


def _silu_gradient(grad: Tensor, x: Tensor) -> Tensor:
    # aten's silu_backward has no derivative.
    gate = torch.sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


ACTIVATIONS = {
    None: Activation(0, lambda x: x, lambda grad, _: grad, False),
    "relu": Activation(1, F.relu, lambda grad, y: aten.threshold_backward(grad, y, 0), False),
    "gelu": Activation(2, F.gelu, aten.gelu_backward, True),
    "gelu_tanh": Activation(
        3,
        partial(F.gelu, approximate="tanh"),
        partial(aten.gelu_backward, approximate="tanh"),
        True,
    ),
    "silu": Activation(4, F.silu, _silu_gradient, True),
    "sigmoid": Activation(5, torch.sigmoid, aten.sigmoid_backward, False),
}


def activation_named(op: str, name: str | None) -> Activation:
    if name is not None:
        check_choice(op, "activation", name, tuple(ACTIVATIONS))
    return ACTIVATIONS[name]
