"""cuBLAS's FP8 product, through `torch._scaled_mm` with accurate sums: its time, and the call.

It is offered only for tensor scales. Our kernels nearly always beat it under row scales, and
transposing the scales of each step, as torch wants them, costs more than it gains.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hpc_ops.gemm.routes.concurrency import overlapped
from hpc_ops.quant.formats import PER_TENSOR
from hpc_ops.quant.problem import Factor, Offer, Problem, Product, Stored
from hpc_ops.quant.routes.eight.costs import traits_of
from hpc_ops.quant.routes.eight.factors import Factors
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import PACK_BYTES, aligned_copy
from hpc_ops.runtime.plans import Plan

ALGORITHM = "cublas"

_PRODUCTS_PER_US = 739_000_000
# The rows that a side's last tile wastes.
_PADDING = 9.26
# Both this model and our kernels' err by about 6%. In doubt, the route that cannot lose goes first.
_BENEFIT_OF_DOUBT = 0.87


class ScaledMm(NamedTuple):
    problem: Problem

    def __str__(self) -> str:
        return "scaled_mm"

    def run(self, device: int, product: Product) -> None:
        m, n, k, x_factor, weight_factor = self.problem[:5]
        out, x, weight, bias = product[:4]
        with torch.no_grad():
            torch._scaled_mm(
                x.data.as_strided((m, k), (x_factor.stride, 1)),
                weight.data.as_strided((k, n), (1, weight_factor.stride)),
                _scale(x),
                _scale(weight),
                None if bias is None else aligned_copy(bias),
                out_dtype=out.dtype,
                out=out.view(m, n),
            )


def _scale(factor: Stored) -> Tensor:
    assert factor.scale is not None
    return aligned_copy(factor.scale)


def offers(card: Card, factors: Factors) -> Iterator[Offer]:
    problem = factors.problem
    if card.is_hopper and _takes(problem):
        time = _likely_time(factors)
        reason = f"modelled at {time:.1f} us"
        yield Offer(time, Plan(ALGORITHM, reason, ScaledMm(problem), vendor=True))


def _takes(problem: Problem) -> bool:
    _, n, k, x, weight, _, out_dtype, biased, activated = problem
    return (
        torch.float8_e4m3fn in (x.dtype, weight.dtype)
        and all(_is_plain(factor, k) for factor in (x, weight))
        and (n | k) % PACK_BYTES == 0
        and (out_dtype.itemsize == 2 or (out_dtype == torch.float32 and not biased))
        and not activated
    )


def _is_plain(factor: Factor, k: int) -> bool:
    is_packed = factor.aligned and factor.stride % PACK_BYTES == 0 and factor.stride >= k
    return is_packed and factor.block == PER_TENSOR


def _likely_time(factors: Factors) -> float:
    """In microseconds, fitted on an H100."""
    m, n, k = factors.problem[:3]
    traits = traits_of(factors, has_strips=False)
    products = (m + _PADDING) * (n + _PADDING) * k * (1 + 0.398 * traits.straddling)
    memory = 0.883 * traits.reading + 1.71 * traits.writing
    latency = 3.08 + 7.85 * k / (k + 8800) * (1 + 0.132 * traits.straddling)
    return _BENEFIT_OF_DOUBT * (latency + overlapped(2.15, products / _PRODUCTS_PER_US, memory))
