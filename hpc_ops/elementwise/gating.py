"""Gated linear units: activation(gate) * up."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hpc_ops.elementwise.activations import check_alike, gelu_kind
from hpc_ops.elementwise.conversion import cast
from hpc_ops.elementwise.map_plans import ALGORITHMS
from hpc_ops.elementwise.mapping import Map
from hpc_ops.runtime.activations import ACTIVATIONS
from hpc_ops.runtime.errors import check_choice, check_dtype
from hpc_ops.runtime.op import Gradient, Op
from hpc_ops.runtime.planner import without_config
from hpc_ops.runtime.routing import FLOAT_DTYPES, Unsupported, public

Pair = tuple[Tensor, Tensor]

_forward_map, _backward_map = Map("gated"), Map("gated_backward")


def _outputs(gate: Tensor, up: Tensor, kind: str, algorithm: str | None) -> Tensor:
    check_choice("gated", "kind", kind, ("silu", "gelu", "gelu_tanh"))
    check_dtype("gated", "gate", gate, *FLOAT_DTYPES)
    check_alike("gated", "up", up, gate)
    return torch.empty_like(gate)


def _kernel(y: Tensor, gate: Tensor, up: Tensor, kind: str, algorithm: str | None) -> None:
    _forward_map(y, (gate, up), algorithm, ACTIVATIONS[kind].code)


def _save(ctx: Any, inputs: Any, _: Tensor) -> None:
    gate, up, ctx.kind, algorithm = inputs
    ctx.algorithm = without_config(algorithm)
    ctx.save_for_backward(gate, up)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    return *_gradients.in_backward(grad, *ctx.saved_tensors, ctx.kind, ctx.algorithm), None, None


_gated = Op(
    "gated(Tensor gate, Tensor up, str kind, str? algorithm) -> Tensor",
    outputs=_outputs,
    kernel=_kernel,
    reference=lambda gate, up, kind, _: ACTIVATIONS[kind].stock(gate) * up,
    gradient=Gradient(_save, _backward),
)


def _gradients_outputs(
    grad: Tensor, gate: Tensor, up: Tensor, kind: str, algorithm: str | None
) -> Pair:
    check_alike("gated_backward", "grad", grad, gate)
    return _outputs(gate, up, kind, algorithm), torch.empty_like(gate)


def _gradients_kernel(
    results: Pair, grad: Tensor, gate: Tensor, up: Tensor, kind: str, algorithm: str | None
) -> None:
    code = ACTIVATIONS[kind].code
    _backward_map(results[0], (gate, up, grad), algorithm, code, second_output=results[1])


def _gradients_reference(
    grad: Tensor, gate: Tensor, up: Tensor, kind: str, algorithm: str | None
) -> Pair:
    activation = ACTIVATIONS[kind]
    return activation.stock_gradient(grad * up, gate), grad * activation.stock(gate)


_gradients = Op(
    "gated_backward(Tensor grad, Tensor gate, Tensor up, str kind, str? algorithm)"
    " -> (Tensor, Tensor)",
    outputs=_gradients_outputs,
    kernel=_gradients_kernel,
    reference=_gradients_reference,
)


def _gate(gate: Tensor, up: Tensor, kind: str, algorithm: str | None) -> Tensor | Unsupported:
    if up.dtype != gate.dtype:
        if up.dtype not in FLOAT_DTYPES or not (gate.dim() and up.dim()):
            return Unsupported(f"there is no kernel for {gate.dtype} and {up.dtype} together")
        gate, up = cast(gate, torch.float32), cast(up, torch.float32)
    if up.shape != gate.shape:
        gate, up = torch.broadcast_tensors(gate, up)
    return _gated(gate, up, kind, algorithm)


def _stock_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


@public(_stock_swiglu, algorithms=ALGORITHMS)
def swiglu(gate: Tensor, up: Tensor, *, algorithm: str | None = None) -> Tensor | Unsupported:
    """`silu(gate) * up` in one pass, rounded once. Backward keeps only the two inputs."""
    return _gate(gate, up, "silu", algorithm)


def _stock_geglu(gate: Tensor, up: Tensor, approximate: str = "none") -> Tensor:
    return F.gelu(gate, approximate=approximate) * up


@public(_stock_geglu, algorithms=ALGORITHMS)
def geglu(
    gate: Tensor, up: Tensor, approximate: str = "none", *, algorithm: str | None = None
) -> Tensor | Unsupported:
    """`gelu(gate, approximate) * up` in one pass, rounded once, like `swiglu`."""
    return _gate(gate, up, gelu_kind("geglu", approximate), algorithm)
