"""cuBLAS, through torch: a model of its time, and the call."""

import torch

from hpc_ops.gemm.operands import ALIGNED_ELEMENTS
from hpc_ops.gemm.problem import Problem, Product
from hpc_ops.gemm.routes.dense.costs import cublas_time
from hpc_ops.runtime.activations import ACTIVATIONS

_UNALIGNED_SLOWDOWN = 4
_FP32_SLOWDOWN = 10


def likely_time(problem: Problem) -> float:
    size = problem.size
    time = cublas_time(size, bool(problem.residual) + problem.activated)
    if problem.dtype == torch.float32:
        return time * _FP32_SLOWDOWN
    return time * (_UNALIGNED_SLOWDOWN if (size.n | size.k) % ALIGNED_ELEMENTS else 1)


def run(product: Product) -> None:
    out, kept, x, weight, bias, residual, alpha, beta, activation = product
    total = out if kept is None else kept
    shaped, multiply = total, torch.addmm if weight.dim() == 2 else torch.baddbmm
    if weight.dim() == 2:
        shaped = total.view(-1, total.shape[-1])
        x = x.reshape(shaped.shape[0], x.shape[-1])
    factors = (x, weight.mT) if x.dtype == out.dtype else (x, weight.mT, out.dtype)
    with torch.no_grad():
        if bias is not None:
            multiply(bias, *factors, alpha=alpha, out=shaped)
            if residual is not None:
                total.add_(residual, alpha=beta)
        elif residual is not None:
            multiply(residual.reshape(shaped.shape), *factors, beta=beta, alpha=alpha, out=shaped)
        else:
            multiply(shaped, *factors, beta=0, alpha=alpha, out=shaped)
        if activation is not None:
            ACTIVATIONS[activation].stock_into(total, out=out)
