"""cuBLAS's FP8 product, through `torch._scaled_mm` with accurate sums: its time, and the call.

It is offered only for the kinds of scales under which it sometimes beats our kernels.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from hpc_ops.gemm.routes.concurrency import overlapped
from hpc_ops.quant.formats import PER_TENSOR
from hpc_ops.quant.problem import Factor, Offer, Problem, Product, Stored
from hpc_ops.quant.routes.eight.costs import traits_of
from hpc_ops.quant.routes.eight.factors import STEP_DEPTH, Factors
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import PACK_BYTES, aligned_copy
from hpc_ops.runtime.plans import Plan

ALGORITHM = "cublas"

_GROUPS = (1, STEP_DEPTH)
_KNOWS_GROUPS = TorchVersion(torch.version.cuda or "0") >= "12.9"


class _Costs(NamedTuple):
    """Fitted on an H100, in microseconds."""

    launch: float
    # More for a long K, which it walks or splits.
    long_k: float
    products_per_us: float
    # The rows that a side's last tile wastes.
    padding: float
    # Against memory's best time for the output.
    written: float
    sharpness: float
    # Torch wants the scales of groups transposed, which takes two more kernels.
    transposing: float


_COSTS = {
    PER_TENSOR: _Costs(3.08, 7.85, 739_000_000, 9.26, 1.71, 2.15, 0),
    _GROUPS: _Costs(2.85, 9.38, 534_000_000, 20.4, 2.09, 1.75, 4.5),
}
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
                _transposed_scales(x).T,
                _transposed_scales(weight),
                None if bias is None else aligned_copy(bias),
                out_dtype=out.dtype,
                out=out.view(m, n),
            )


def _transposed_scales(factor: Stored) -> Tensor:
    assert factor.scale is not None
    return aligned_copy(factor.scale.T)


def offers(card: Card, factors: Factors) -> Iterator[Offer]:
    problem = factors.problem
    if card.is_hopper and _takes(problem):
        time = _likely_time(factors)
        scales = 4 * (problem.m + problem.n) * (problem.k // STEP_DEPTH) * factors.is_stepwise
        reason = f"modelled at {time:.1f} us"
        yield Offer(time, Plan(ALGORITHM, reason, ScaledMm(problem), scales, vendor=True))


def _takes(problem: Problem) -> bool:
    m, n, k, x, weight, _, out_dtype, biased, activated = problem
    if activated or (n | k) % PACK_BYTES or not (_is_packed(x, k) and _is_packed(weight, k)):
        return False
    if x.block == weight.block == PER_TENSOR:
        stores = out_dtype.itemsize == 2 or (out_dtype == torch.float32 and not biased)
        return stores and torch.float8_e4m3fn in (x.dtype, weight.dtype)
    return (
        _KNOWS_GROUPS
        and x.block == weight.block == _GROUPS
        and x.dtype == weight.dtype == torch.float8_e4m3fn
        and m % 4 == k % STEP_DEPTH == 0
        and k > STEP_DEPTH
        and out_dtype in (torch.bfloat16, torch.float32)
        and not biased
    )


def _is_packed(factor: Factor, k: int) -> bool:
    return factor.aligned and factor.stride % PACK_BYTES == 0 and factor.stride >= k


def _likely_time(factors: Factors) -> float:
    m, n, k = factors.problem[:3]
    costs, traits = _COSTS[factors.problem.x.block], traits_of(factors, has_strips=False)
    products = (m + costs.padding) * (n + costs.padding) * k * (1 + 0.398 * traits.straddling)
    memory = 0.883 * traits.reading + costs.written * traits.writing
    latency = costs.launch + costs.long_k * k / (k + 8800) * (1 + 0.132 * traits.straddling)
    work = overlapped(costs.sharpness, products / costs.products_per_us, memory)
    return _BENEFIT_OF_DOUBT * (latency + work) + costs.transposing
