"""RMSNorm and SwiGLU that quantize their result in the same pass."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hpc_ops import elementwise, reduction
from hpc_ops.quant import launches
from hpc_ops.quant.conversion import (
    REQUEST,
    Outputs,
    parts_among,
    quantized_by_reference,
    quantized_outputs,
)
from hpc_ops.quant.formats import Granularity
from hpc_ops.quant.functions import Request, held, request
from hpc_ops.quant.tensor import QuantizedTensor
from hpc_ops.runtime.errors import bad_argument, check_dtype, check_shape
from hpc_ops.runtime.holders import planned_among, run
from hpc_ops.runtime.prepared import Kernel, PreparedOp

# What torch uses for 16-bit inputs too, since it computes them in fp32.
_DEFAULT_EPS = torch.finfo(torch.float32).eps


@planned_among()
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float | None = None,
    format: str = "int8",
    granularity: Granularity = "row",
    symmetric: bool = True,
    *,
    scale: Tensor | float | None = None,
    zero_point: Tensor | int | None = None,
) -> QuantizedTensor:
    """`quantize` of the RMSNorm of the last dimension."""
    asked = request("quant.rms_norm", x, format, granularity, symmetric, scale, zero_point)
    return _normed("quant.rms_norm", x, None, weight, eps, asked)[0]


@planned_among()
def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float | None = None,
    format: str = "int8",
    granularity: Granularity = "row",
    symmetric: bool = True,
    *,
    scale: Tensor | float | None = None,
    zero_point: Tensor | int | None = None,
) -> tuple[QuantizedTensor, Tensor]:
    """`quant.rms_norm(x + residual)`, and `x + residual`, which keeps its gradient."""
    name = "quant.add_rms_norm"
    trains = torch.is_grad_enabled() and (x.requires_grad or residual.requires_grad)
    asked = request(name, x, format, granularity, symmetric, scale, zero_point)
    if trains or x.dtype != residual.dtype:
        check_shape(name, "residual", residual, x.shape)
        total = x + residual
        return _normed(name, total, None, weight, eps, asked)[0], total
    return _normed(name, x, residual.detach(), weight, eps, asked)


@planned_among()
def swiglu(
    gate: Tensor,
    up: Tensor,
    format: str = "int8",
    granularity: Granularity = "row",
    symmetric: bool = True,
    *,
    scale: Tensor | float | None = None,
    zero_point: Tensor | int | None = None,
) -> QuantizedTensor:
    """`quantize(silu(gate) * up)`. The halves of one tensor are read where they lie."""
    asked = request("quant.swiglu", gate, format, granularity, symmetric, scale, zero_point)
    outputs = run("quant.swiglu", _gate_op, gate.dtype, gate.detach(), up.detach(), *asked)
    return held(outputs, gate, asked)


def _normed(
    name: str,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    eps: float | None,
    asked: Request,
) -> tuple[QuantizedTensor, Tensor]:
    weight = None if weight is None else weight.detach()
    eps = _DEFAULT_EPS if eps is None else eps
    outputs = run(name, _norm_op, x.dtype, x.detach(), residual, weight, eps, *asked)
    return held(outputs, x, asked), outputs[3]


def _norm_outputs(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, eps: float, *asked: Any
) -> tuple[Tensor | None, ...]:
    name = "quant.rms_norm" if residual is None else "quant.add_rms_norm"
    outputs = quantized_outputs(name, x, *asked)
    if weight is not None:
        check_shape(name, "weight", weight, x.shape[-1:])
        if not weight.is_floating_point():
            raise bad_argument(name, "weight", "hold floats", weight.dtype)
    if residual is None:
        return *outputs, None
    check_dtype(name, "residual", residual, x.dtype)
    check_shape(name, "residual", residual, x.shape)
    return *outputs, x.new_empty(*x.shape)


def _prepare_norm(outputs: Any, *args: Any) -> Kernel:
    x, _, weight, _, scale, _, dtype, block, _ = args
    fused = None
    if weight is None or (weight.dtype == x.dtype and weight.is_contiguous()):
        fused = launches.fused_quantizer(x, outputs[0], block, scale is None, launches.RMS_NORM)

    def kernel(outputs: Any, args: tuple[Any, ...]) -> None:
        x, residual, weight, eps, scale, zero_point = args[:6]
        parts, total = parts_among(outputs[:3], scale, zero_point), outputs[3]
        if fused:
            return fused(parts, x, residual, weight, total, eps)
        with torch.no_grad(), torch.autocast("cuda", enabled=False):
            x = x if residual is None else torch.add(x, residual, out=total)
            normed = reduction.rms_norm(x, x.shape[-1:], weight, eps)
        return launches.quantize(normed, parts, block, dtype, scale is None)

    return kernel


def _norm_reference(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, eps: float, *asked: Any
) -> tuple[Tensor | None, ...]:
    total = x if residual is None else x + residual
    normed = F.rms_norm(
        total.float(), x.shape[-1:], None if weight is None else weight.float(), eps
    )
    return *quantized_by_reference(normed.to(x.dtype), *asked), None if residual is None else total


_norm_op = PreparedOp(
    f"rms_norm_quantized(Tensor x, Tensor? residual, Tensor? weight, float eps, {REQUEST}) "
    "-> (Tensor, Tensor?, Tensor?, Tensor?)",
    outputs=_norm_outputs,
    prepare=_prepare_norm,
    reference=_norm_reference,
)


def _gate_outputs(gate: Tensor, up: Tensor, *asked: Any) -> Outputs:
    check_dtype("quant.swiglu", "up", up, gate.dtype)
    check_shape("quant.swiglu", "up", up, gate.shape)
    return quantized_outputs("quant.swiglu", gate, *asked)


def _prepare_gate(outputs: Outputs, *args: Any) -> Kernel:
    gate, _, scale, _, dtype, block, _ = args
    fused = launches.fused_quantizer(gate, outputs[0], block, scale is None, launches.SWIGLU)

    def kernel(outputs: Outputs, args: tuple[Any, ...]) -> None:
        gate, up, scale, zero_point = args[:4]
        parts = parts_among(outputs, scale, zero_point)
        if fused:
            return fused(parts, gate, up, None, None, 0.0)
        return launches.quantize(elementwise.swiglu(gate, up), parts, block, dtype, scale is None)

    return kernel


_gate_op = PreparedOp(
    f"swiglu_quantized(Tensor gate, Tensor up, {REQUEST}) -> (Tensor, Tensor?, Tensor?)",
    outputs=_gate_outputs,
    prepare=_prepare_gate,
    reference=lambda gate, up, *asked: quantized_by_reference(
        (F.silu(gate.float()) * up).to(gate.dtype), *asked
    ),
)
