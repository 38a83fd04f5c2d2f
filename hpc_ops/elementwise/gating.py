"""Gated linear units: activation(gate) * up."""

from typing import Any

import torch
from torch import Tensor

from hpc_ops.elementwise.activations import check_alike, gelu_kind
from hpc_ops.elementwise.conversion import cast
from hpc_ops.elementwise.map_plans import ALGORITHMS
from hpc_ops.elementwise.mapping import Map
from hpc_ops.runtime.activations import ACTIVATIONS
from hpc_ops.runtime.errors import bad_argument, check_choice, check_dtype
from hpc_ops.runtime.op import Gradient, Op
from hpc_ops.runtime.planner import without_config
from hpc_ops.runtime.routing import FLOAT_DTYPES, Unsupported, public

# Where `up` is None, `gate` holds both: its last dimension is the gates, then the ups.
Gradients = tuple[Tensor, Tensor | None]

GATES = tuple(name for name in ACTIVATIONS if name)

_forward_map, _backward_map = Map("gated"), Map("gated_backward")


def _halves(gate: Tensor, up: Tensor | None) -> tuple[Tensor, Tensor]:
    if up is not None:
        return gate, up
    if gate.dim() == 0 or gate.shape[-1] % 2:
        expected = "end in an even size when `up` is None"
        raise bad_argument("gated", "gate", expected, f"shape {list(gate.shape)}")
    width = gate.shape[-1] // 2
    return gate.narrow(-1, 0, width), gate.narrow(-1, width, width)


def _check(gate: Tensor, up: Tensor | None, kind: str) -> Tensor:
    """Returns the gates."""
    check_choice("gated", "kind", kind, GATES)
    check_dtype("gated", "gate", gate, *FLOAT_DTYPES)
    gate, up = _halves(gate, up)
    check_alike("gated", "up", up, gate)
    return gate


def _outputs(gate: Tensor, up: Tensor | None, kind: str, algorithm: str | None) -> Tensor:
    return torch.empty_like(_check(gate, up, kind))


def run_gate(y: Tensor, gate: Tensor, up: Tensor | None, kind: str, algorithm: str | None) -> None:
    _forward_map(y, _halves(gate, up), algorithm, ACTIVATIONS[kind].code)


def stock_gate(gate: Tensor, up: Tensor | None, kind: str, algorithm: str | None = None) -> Tensor:
    gate, up = _halves(gate, up)
    return ACTIVATIONS[kind].stock(gate) * up


def _save(ctx: Any, inputs: Any, _: Tensor) -> None:
    gate, up, ctx.kind, algorithm = inputs
    ctx.algorithm = without_config(algorithm)
    ctx.save_for_backward(gate, up)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    return (
        *gate_gradients.in_backward(grad, *ctx.saved_tensors, ctx.kind, ctx.algorithm),
        None,
        None,
    )


_gated = Op(
    "gated(Tensor gate, Tensor? up, str kind, str? algorithm) -> Tensor",
    outputs=_outputs,
    kernel=run_gate,
    reference=stock_gate,
    gradient=Gradient(_save, _backward),
)


def _gradients_outputs(
    grad: Tensor, gate: Tensor, up: Tensor | None, kind: str, algorithm: str | None
) -> Gradients:
    check_alike("gated_backward", "grad", grad, _check(gate, up, kind))
    return torch.empty_like(gate), None if up is None else torch.empty_like(gate)


def _gradients_kernel(
    results: Gradients,
    grad: Tensor,
    gate: Tensor,
    up: Tensor | None,
    kind: str,
    algorithm: str | None,
) -> None:
    gate_grad, up_grad = _halves(*results)
    inputs = *_halves(gate, up), grad
    _backward_map(gate_grad, inputs, algorithm, ACTIVATIONS[kind].code, second_output=up_grad)


def stock_gate_gradients(
    grad: Tensor, gate: Tensor, up: Tensor | None, kind: str, algorithm: str | None = None
) -> Gradients:
    activation, (gates, ups) = ACTIVATIONS[kind], _halves(gate, up)
    active = activation.stock(gates)
    saved = gates if activation.saves_input else active
    pair = activation.stock_gradient(grad * ups, saved), grad * active
    return (torch.cat(pair, -1), None) if up is None else pair


gate_gradients = Op(
    "gated_backward(Tensor grad, Tensor gate, Tensor? up, str kind, str? algorithm)"
    " -> (Tensor, Tensor?)",
    outputs=_gradients_outputs,
    kernel=_gradients_kernel,
    reference=stock_gate_gradients,
)


def _gate(
    gate: Tensor, up: Tensor | None, kind: str, algorithm: str | None
) -> Tensor | Unsupported:
    if up is not None and up.dtype != gate.dtype:
        if up.dtype not in FLOAT_DTYPES or not (gate.dim() and up.dim()):
            return Unsupported(f"there is no kernel for {gate.dtype} and {up.dtype} together")
        gate, up = cast(gate, torch.float32), cast(up, torch.float32)
    if up is not None and up.shape != gate.shape:
        gate, up = torch.broadcast_tensors(gate, up)
    return _gated(gate, up, kind, algorithm)


def _stock_swiglu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    return stock_gate(gate, up, "silu")


@public(_stock_swiglu, algorithms=ALGORITHMS)
def swiglu(
    gate: Tensor, up: Tensor | None = None, *, algorithm: str | None = None
) -> Tensor | Unsupported:
    """`silu(gate) * up` in one pass, rounded once. Backward keeps only the inputs.

    Without `up`, the two are `gate.chunk(2, -1)`, and their gradients need no concatenation.
    """
    return _gate(gate, up, "silu", algorithm)


def _stock_geglu(gate: Tensor, up: Tensor | None = None, approximate: str = "none") -> Tensor:
    return stock_gate(gate, up, gelu_kind("geglu", approximate))


@public(_stock_geglu, algorithms=ALGORITHMS)
def geglu(
    gate: Tensor,
    up: Tensor | None = None,
    approximate: str = "none",
    *,
    algorithm: str | None = None,
) -> Tensor | Unsupported:
    """`gelu(gate, approximate) * up`, and otherwise like `swiglu`."""
    return _gate(gate, up, gelu_kind("geglu", approximate), algorithm)
