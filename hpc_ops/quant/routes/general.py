"""Any product: the factors are dequantized, and the dense kernels multiply them."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hpc_ops.gemm import planning as dense_planning
from hpc_ops.gemm.execution import run_product
from hpc_ops.quant import launches
from hpc_ops.quant.formats import PER_TENSOR
from hpc_ops.quant.problem import Factor, Offer, Problem, Product, Stored
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.plans import Plan

_LAUNCH_US = 3.0
_BYTES_PER_US = 2_700_000


class Dequantized(NamedTuple):
    problem: Problem

    def __str__(self) -> str:
        return "dense"

    def run(self, device: int, product: Product) -> None:
        out, x, weight, bias, activation, out_scale = product
        problem = self.problem
        dtype = _factor_dtype(problem)
        factors = self._values(x, problem.x, dtype), self._values(weight, problem.weight, dtype)
        # An 8-bit result is rounded once, from fp32.
        total = out if out_scale is None else torch.empty_like(out, dtype=torch.float32)
        wider = None if total.dtype == dtype else total.dtype
        bias = None if bias is None else bias.to(total.dtype)
        run_product((total, None), *factors, bias, None, 1.0, 1.0, activation, False, wider, None)
        if out_scale is not None:
            launches.quantize(total, (out, out_scale, None), PER_TENSOR, out.dtype, measures=False)

    def _values(self, stored: Stored, factor: Factor, dtype: torch.dtype) -> Tensor:
        data, scale, zero_point = stored
        if scale is None:
            return data
        values = data.new_empty(*data.shape[:-1], self.problem.k, dtype=dtype)
        launches.dequantize(values, data, scale, zero_point, factor.block)
        return values


def _factor_dtype(problem: Problem) -> torch.dtype:
    return problem.x.dtype if problem.x.dtype.itemsize > 1 else problem.dtype


def offers(card: Card, problem: Problem) -> Iterator[Offer]:
    m, n, k, x, weight, _, out_dtype, biased, activated = problem
    dtype = _factor_dtype(problem)
    # The bytes that each pass reads and writes. Four bits take as long as a byte.
    passes = [
        (rows * k, rows * k * dtype.itemsize)
        for rows, factor in ((m, x), (n, weight))
        if factor.dtype.itemsize == 1
    ]
    if out_dtype.itemsize == 1:
        passes.append((m * n, 4 * m * n))
        out_dtype = torch.float32
    left, right = (((rows, k), (k, 1), True) for rows in (m, n))
    dense = dense_planning.ranked_offers(
        card, left, right, None, dtype, out_dtype, False, biased, activated
    )[0]
    time = dense.microseconds + sum(_LAUNCH_US + sum(moved) / _BYTES_PER_US for moved in passes)
    scratch = sum(wide for _, wide in passes) + dense.plan.workspace_bytes
    yield Offer(
        time, Plan("dequantize", f"modelled at {time:.1f} us", Dequantized(problem), scratch)
    )
