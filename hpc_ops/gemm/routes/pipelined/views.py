"""A thin product as its kernels see it. csrc/gemm/thin/params.h explains the words."""

from typing import NamedTuple

import torch

from hpc_ops.gemm.problem import Placement, Problem, Product, Size
from hpc_ops.runtime.activations import ACTIVATIONS
from hpc_ops.runtime.layout import DTYPE_CODES, merged_stride


class Strides(NamedTuple):
    """Fills a `Strides` of csrc/gemm/thin/params.h."""

    batch: int
    row: int
    column: int


_NOWHERE = Strides(0, 0, 0)
_ABSENT = None, _NOWHERE


class View(NamedTuple):
    size: Size
    x: Strides
    weight: Strides
    residual: Strides
    dtype_code: int
    is_fp32_out: bool

    def output(self, product: Product) -> tuple[object, ...]:
        """Fills an `Output` of csrc/gemm/thin/params.h."""
        out, kept, _, _, bias, residual, alpha, beta, activation = product
        return (
            out,
            kept,
            _ABSENT if bias is None else (bias, (0, 0, bias.stride(0))),
            (residual, self.residual),
            alpha,
            beta,
            ACTIVATIONS[activation].code,
            self.is_fp32_out,
            self.size,
        )


def view_of(problem: Problem) -> View | None:
    """None if no single stride walks the rows of some tensor."""
    batch = problem.size.batch
    x, weight = _strides(problem.x, batch), _strides(problem.weight, batch)
    residual = _strides(problem.residual, batch) if problem.residual else _NOWHERE
    if x is None or weight is None or residual is None:
        return None
    code = DTYPE_CODES[problem.dtype]
    return View(problem.size, x, weight, residual, code, problem.out_dtype == torch.float32)


def _strides(placement: Placement, batch: int) -> Strides | None:
    shape, strides, _ = placement
    first = int(batch > 1)
    row = merged_stride(shape[first:-1], strides[first:-1], 1)
    column = strides[-1] if shape[-1] > 1 else 1
    return None if row is None else Strides(strides[0] * first, row, column)
