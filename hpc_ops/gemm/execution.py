"""Runs a product by its plan."""

import torch
from torch import Tensor

from hpc_ops.gemm.operands import allows_tf32, placement
from hpc_ops.gemm.planning import planner
from hpc_ops.gemm.problem import Product
from hpc_ops.gemm.routes import cublas
from hpc_ops.runtime.errors import check_dtype
from hpc_ops.runtime.routing import FLOAT_DTYPES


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
    out_dtype: torch.dtype | None,
    algorithm: str | None,
) -> None:
    check_dtype("linear", "input", x, *FLOAT_DTYPES)
    if beta == 0:  # As in BLAS, the residual is then not read.
        residual = None
    product = Product(*outputs, x, weight, bias, residual, alpha, beta, activation)
    if x.numel() == 0 or weight.numel() == 0:
        if product.out.numel():
            cublas.run(product)
        return
    device, dtype = x.get_device(), x.dtype
    plan = planner(
        device,
        algorithm,
        placement(x),
        placement(weight),
        None if residual is None else placement(residual),
        dtype,
        out_dtype or dtype,
        dtype is torch.float32 and allows_tf32(),
        bias is not None,
        activation is not None,
    )
    if plan.vendor:
        cublas.run(product)
    else:
        plan.config.run(device, product)
