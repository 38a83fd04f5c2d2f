"""ReLU, the sigmoid, GELU and SiLU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hpc_ops.elementwise.in_place import InPlace
from hpc_ops.elementwise.map_plans import ALGORITHMS
from hpc_ops.elementwise.mapping import Map
from hpc_ops.runtime.activations import ACTIVATIONS, activation_named
from hpc_ops.runtime.errors import bad_argument, check_dtype, check_shape
from hpc_ops.runtime.op import Gradient, Op
from hpc_ops.runtime.planner import without_config
from hpc_ops.runtime.routing import FLOAT_DTYPES, Unsupported, public

_forward_map, _backward_map = Map("activation"), Map("activation_backward")


def gelu_kind(op: str, approximate: str) -> str:
    if approximate not in ("none", "tanh"):
        raise bad_argument(op, "approximate", "be 'none' or 'tanh'", repr(approximate))
    return "gelu" if approximate == "none" else "gelu_tanh"


def check_alike(op: str, name: str, tensor: Tensor, model: Tensor) -> None:
    check_dtype(op, name, tensor, model.dtype)
    check_shape(op, name, tensor, model.shape)


def _check(x: Tensor, kind: str, algorithm: str | None) -> None:
    check_dtype("activation", "input", x, *FLOAT_DTYPES)
    activation_named("activation", kind)


def _outputs(x: Tensor, kind: str, algorithm: str | None) -> Tensor:
    _check(x, kind, algorithm)
    return torch.empty_like(x)


def _kernel(y: Tensor, x: Tensor, kind: str, algorithm: str | None) -> None:
    _forward_map(y, (x,), algorithm, ACTIVATIONS[kind].code)


def _save(ctx: Any, inputs: Any, y: Tensor) -> None:
    x, ctx.kind, algorithm = inputs
    ctx.algorithm = without_config(algorithm)
    ctx.save_for_backward(x if ACTIVATIONS[ctx.kind].saves_input else y)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    return _gradient.in_backward(grad, *ctx.saved_tensors, ctx.kind, ctx.algorithm), None, None


_activation = Op(
    "activation(Tensor input, str kind, str? algorithm) -> Tensor",
    outputs=_outputs,
    kernel=_kernel,
    reference=lambda x, kind, _: ACTIVATIONS[kind].stock(x),
    gradient=Gradient(_save, _backward),
)
_activation_ = InPlace(_activation, _check)


def _gradient_outputs(grad: Tensor, saved: Tensor, kind: str, algorithm: str | None) -> Tensor:
    check_alike("activation_backward", "grad", grad, saved)
    return _outputs(saved, kind, algorithm)


def _gradient_kernel(
    result: Tensor, grad: Tensor, saved: Tensor, kind: str, algorithm: str | None
) -> None:
    _backward_map(result, (saved, grad), algorithm, ACTIVATIONS[kind].code)


_gradient = Op(
    "activation_backward(Tensor grad, Tensor saved, str kind, str? algorithm) -> Tensor",
    outputs=_gradient_outputs,
    kernel=_gradient_kernel,
    reference=lambda grad, saved, kind, _: ACTIVATIONS[kind].stock_gradient(grad, saved),
)


@public(F.relu, algorithms=ALGORITHMS)
def relu(input: Tensor, inplace: bool = False, *, algorithm: str | None = None) -> Tensor:
    """`torch.nn.functional.relu`."""
    if inplace:
        return _activation_("relu", input, "relu", algorithm)
    return _activation(input, "relu", algorithm)


@public(torch.sigmoid, algorithms=ALGORITHMS)
def sigmoid(
    input: Tensor, *, out: Tensor | None = None, algorithm: str | None = None
) -> Tensor | Unsupported:
    """`torch.sigmoid`."""
    if out is not None:
        return Unsupported("`out` is given")
    return _activation(input, "sigmoid", algorithm)


def _stock_gelu(input: Tensor, approximate: str = "none") -> Tensor:
    return F.gelu(input, approximate=approximate)


@public(_stock_gelu, algorithms=ALGORITHMS)
def gelu(input: Tensor, approximate: str = "none", *, algorithm: str | None = None) -> Tensor:
    """`torch.nn.functional.gelu`."""
    return _activation(input, gelu_kind("gelu", approximate), algorithm)


@public(F.silu, algorithms=ALGORITHMS)
def silu(input: Tensor, inplace: bool = False, *, algorithm: str | None = None) -> Tensor:
    """`torch.nn.functional.silu`."""
    if inplace:
        return _activation_("silu", input, "silu", algorithm, saves_input=True)
    return _activation(input, "silu", algorithm)
