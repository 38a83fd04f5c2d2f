"""Runs a product by its plan."""

import torch
from torch import Tensor

from hpc_ops.gemm.operands import Layout, repacked
from hpc_ops.gemm.planning import HopperLaunch, Placement, planner
from hpc_ops.runtime.activations import ACTIVATIONS
from hpc_ops.runtime.errors import check_dtype
from hpc_ops.runtime.layout import DTYPE_CODES, PACK_BYTES, aligned_copy
from hpc_ops.runtime.library import launch
from hpc_ops.runtime.routing import HALF_DTYPES

_ABSENT = None, Layout(0, 0, True)


def run_product(
    outputs: tuple[Tensor, Tensor | None],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    alpha: float,
    beta: float,
    activation: str | None,
    keep: bool,
    algorithm: str | None,
) -> None:
    out, kept = outputs
    check_dtype("linear", "input", x, *HALF_DTYPES)
    if beta == 0:  # As in BLAS, the residual is then not read.
        residual = None
    if x.numel() == 0 or weight.numel() == 0:
        if out.numel():
            _run_cublas(out, kept, x, weight, bias, residual, alpha, beta, activation)
        return
    device = x.get_device()
    placed_residual = None if residual is None else _placement(residual)
    placements = _placement(x), _placement(weight), placed_residual
    plan = planner(device, algorithm, *placements, activation is not None)
    if plan.vendor:
        _run_cublas(out, kept, x, weight, bias, residual, alpha, beta, activation)
        return
    config: HopperLaunch = plan.config
    size, x_operand, weight_operand, residual_operand, tiling = config
    if x_operand.copied_elements:
        x = repacked(x, x_operand, (size.batch, size.m, size.k))
    if weight_operand.copied_elements:
        weight = repacked(weight, weight_operand, (size.batch, size.n, size.k))
    if residual is not None and residual_operand and residual_operand.copied_elements:
        residual = repacked(residual, residual_operand, (size.batch, size.m, size.n))
    epilogue = (
        out,
        kept,
        None if bias is None else aligned_copy(bias),
        (residual, residual_operand.layout) if residual_operand else _ABSENT,
        alpha,
        beta,
        ACTIVATIONS[activation].code,
    )
    partials = (
        x.new_empty(tiling.partial_sums, dtype=torch.float32) if tiling.split_patches else None
    )
    factors = (x, x_operand.layout), (weight, weight_operand.layout)
    launch("gemm_sm90", device, *factors, epilogue, partials, DTYPE_CODES[x.dtype], size, tiling)


def _placement(tensor: Tensor) -> Placement:
    return tensor.shape, tensor.stride(), tensor.data_ptr() % PACK_BYTES == 0


def _run_cublas(
    out: Tensor,
    kept: Tensor | None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    alpha: float,
    beta: float,
    activation: str | None,
) -> None:
    total = out if kept is None else kept
    shaped, multiply = total, torch.addmm if weight.dim() == 2 else torch.baddbmm
    if weight.dim() == 2:
        shaped = total.view(-1, total.shape[-1])
        x = x.reshape(shaped.shape[0], x.shape[-1])
    with torch.no_grad():
        if bias is not None:
            multiply(bias, x, weight.mT, alpha=alpha, out=shaped)
            if residual is not None:
                total.add_(residual, alpha=beta)
        elif residual is not None:
            multiply(
                residual.reshape(shaped.shape), x, weight.mT, beta=beta, alpha=alpha, out=shaped
            )
        else:
            multiply(shaped, x, weight.mT, beta=0, alpha=alpha, out=shaped)
        if activation is not None:
            ACTIVATIONS[activation].stock_into(total, out=out)
