"""cuBLAS's FP8 product, through `torch._scaled_mm` with accurate sums: its time, and the call."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hpc_ops.quant.formats import PER_TENSOR
from hpc_ops.quant.problem import Factor, Offer, Problem, Product, Stored
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import PACK_BYTES, aligned_copy
from hpc_ops.runtime.plans import Plan

ALGORITHM = "cublas"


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


def offers(card: Card, problem: Problem) -> Iterator[Offer]:
    if card.is_hopper and _takes(problem):
        time = 1e6
        yield Offer(
            time, Plan(ALGORITHM, f"modelled at {time:.1f} us", ScaledMm(problem), vendor=True)
        )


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
