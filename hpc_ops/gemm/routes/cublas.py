"""cuBLAS, through torch: a model of its time, and the call."""

import math
from typing import NamedTuple

import torch

from hpc_ops.gemm.operands import CACHE_LINE_BYTES
from hpc_ops.gemm.problem import Placement, Problem, Product
from hpc_ops.gemm.routes.concurrency import overlapped
from hpc_ops.runtime.activations import ACTIVATIONS
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import PACK_BYTES, round_up

_BYTES_PER_US = 3_050_000
_LEAST_TILE = 32


class Costs(NamedTuple):
    """Of one family of cuBLAS's kernels."""

    launch: float
    # More for a long K, which it walks or splits; and for each matrix of a batch.
    long_k: float
    matrix: float
    products_per_us: float
    # Against memory's best time.
    read: float
    written: float


# By the precision, and by the bytes that every line is aligned to: 16, 4 or 2.
_COSTS = {
    ("half", 16): Costs(2.96, 2.37, 1.02e-3, 385_000_000, 1, 1.31),
    ("half", 4): Costs(3.95, 9.62, 2.55e-3, 1.23e8, 1.18, 2.24),
    ("half", 2): Costs(3.61, 12.2, 4.25e-4, 5.00e7, 2.82, 2.26),
    ("tf32", 16): Costs(2.19, 53.3, 4.22e-4, 190_000_000, 0.532, 1.48),
    ("tf32", 4): Costs(6.37, 6.59, 4.51e-4, 3.83e7, 1.12, 1.17),
    ("fp32", 16): Costs(3.06, 21.0, 5.42e-4, 2.28e7, 1.21, 1.11),
    ("fp32", 4): Costs(2.77, 31.7, 3.11e-4, 2.06e7, 1.17, 1.2),
}
_VECTOR_COSTS = Costs(3.45, 3.32, 0, 2.38e7, 1, 1.42)
# Our models are an H100's, so other cards are taken for one without wgmma. A GeForce card's plain
# fp32 units reach half the rate of its tensor cores, which no split product can beat.
_PORTABLE_RATES = {"half": 310_000_000, "tf32": 155_000_000, "fp32": 155_000_000}
# Nothing was measured on them, so cuBLAS gets the benefit of the doubt.
_PORTABLE_COSTS = Costs(2.8, 1.5, 5e-4, 0, 1, 1)


def likely_time(card: Card, problem: Problem) -> float:
    """In microseconds. Its times scatter by 2x, so the fit is for ranking: low where in doubt."""
    batch, m, n, k = problem.size
    itemsize, out_size = problem.dtype.itemsize, problem.out_dtype.itemsize
    precision = "half" if itemsize == 2 else "tf32" if problem.tf32 else "fp32"
    lines = [_alignment(factor, itemsize) for factor in (problem.x, problem.weight)]
    alignment = math.gcd(PACK_BYTES, n * itemsize, *lines)
    costs = _COSTS[precision, alignment if alignment == PACK_BYTES else min(alignment, 4)]
    is_vector = batch == 1 and min(m, n) == 1
    if is_vector:
        costs = _VECTOR_COSTS
    # Its copy engine slows on lines that straddle cache lines or, worse, sectors.
    straddling = sum(
        8.09e-3 if line == PACK_BYTES else 0.0117 if PACK_BYTES < line < CACHE_LINE_BYTES else 0
        for line in lines
    )
    rate = costs.products_per_us
    if not card.is_hopper:
        costs = _PORTABLE_COSTS
        rate = _PORTABLE_RATES[precision] / (1 if alignment == PACK_BYTES or itemsize == 4 else 2)
    read, written = batch * (m + n) * k * itemsize, batch * m * n * out_size
    memory = (costs.read * read + costs.written * written) / _BYTES_PER_US
    if not is_vector:
        m, n, k = (round_up(side, _LEAST_TILE) for side in (m, n, k))
    work = overlapped(3.94, batch * m * n * k / rate, memory)
    if card.is_hopper and alignment == PACK_BYTES and precision != "fp32":
        work *= 1 + straddling * k / (k + 2.87e5)
    latency = costs.launch + costs.long_k * k / (k + 1650) + costs.matrix * batch
    # What our epilogue fuses takes torch a pass over the output each.
    passes = bool(problem.residual) + problem.activated
    return latency + work + passes * (2 + 2 * written / _BYTES_PER_US)


def _alignment(placement: Placement, itemsize: int) -> int:
    shape, strides, starts_aligned = placement
    steps = (stride for size, stride in zip(shape, strides, strict=True) if size > 1 and stride > 1)
    return math.gcd(CACHE_LINE_BYTES, itemsize * math.gcd(*steps)) if starts_aligned else itemsize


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
