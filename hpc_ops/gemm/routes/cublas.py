"""cuBLAS, through torch: a model of its time, and the call."""

import torch

from hpc_ops.gemm.problem import Placement, Problem, Product
from hpc_ops.runtime.activations import ACTIVATIONS
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import PACK_BYTES, round_up

_BYTES_PER_US = 3.05e6
_LEAST_TILE, _US_PER_MATRIX = 32, 5e-4
# Products a microsecond in 16 bits, in TF32 and in fp32.
_HOPPER_RATES = 4.0e8, 1.95e8, 2.4e7
_HOPPER_UNALIGNED_RATES = 8e7, 8e7, 2.3e7
# Our models are an H100's, so other cards are taken for one without wgmma. A GeForce card's plain
# fp32 units reach half the rate of its tensor cores, which no split product can beat.
_PORTABLE_RATES = 3.1e8, 1.55e8, 1.55e8
_PORTABLE_UNALIGNED_RATES = 1.5e8, 1.2e8, 1.55e8


def likely_time(card: Card, problem: Problem) -> float:
    """In microseconds. Its times scatter upward by 2x, and this follows their lower edge."""
    batch, m, n, k = problem.size
    itemsize, out_size = problem.dtype.itemsize, problem.out_dtype.itemsize
    out_bytes = batch * m * n * out_size
    aligned = n * itemsize % PACK_BYTES == 0 and all(
        _is_aligned(factor, itemsize) for factor in (problem.x, problem.weight)
    )
    if card.is_hopper:
        rates = _HOPPER_RATES if aligned else _HOPPER_UNALIGNED_RATES
    else:
        rates = _PORTABLE_RATES if aligned else _PORTABLE_UNALIGNED_RATES
    precision = 0 if itemsize == 2 else 1 if problem.tf32 else 2
    if batch > 1:  # Each matrix takes whole tiles of its own.
        m, n, k = (round_up(side, _LEAST_TILE) for side in (m, n, k))
    arithmetic = batch * m * n * k / rates[precision]
    memory = batch * ((m + n) * k * itemsize + m * n * out_size) / _BYTES_PER_US
    work: float = (arithmetic**4 + memory**4) ** 0.25
    latency = 2.8 + batch * _US_PER_MATRIX + min(k / 500, 1.5) + (0 if aligned else 1 + 0.2 * work)
    # What our epilogue fuses takes torch a pass over the output each.
    passes = bool(problem.residual) + problem.activated
    return latency + work + passes * (2 + 2 * out_bytes / _BYTES_PER_US)


def _is_aligned(placement: Placement, itemsize: int) -> bool:
    shape, strides, starts_aligned = placement
    steps = (stride for size, stride in zip(shape, strides, strict=True) if size > 1 and stride > 1)
    return starts_aligned and all(step * itemsize % PACK_BYTES == 0 for step in steps)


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
