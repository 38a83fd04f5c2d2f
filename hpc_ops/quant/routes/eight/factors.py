"""What all kernels for two 8-bit factors are told, and what must run before them."""

from typing import Any, NamedTuple

import torch

from hpc_ops.gemm.operands import Operand, describe, repack_time, repacked
from hpc_ops.quant.problem import TYPE_CODES, WHOLE, Factor, Problem, Product
from hpc_ops.quant.sums import row_sums
from hpc_ops.runtime.activations import ACTIVATIONS
from hpc_ops.runtime.allocation import scratch
from hpc_ops.runtime.layout import ceil_div
from hpc_ops.runtime.library import launch

# As in csrc/quant/eight/params.h.
STEP_DEPTH = 128
# The steps whose scales are fetched early, by `ScaleRing` in csrc/quant/eight/sm90/stages.cuh.
STEPS_AHEAD = 3

_ALL_ROWS_SHIFT = 31
_BYTES_PER_US = 2_700_000
_LAUNCH_US = 2.0


class FactorLayout(NamedTuple):
    """Fills a `FactorLayout` of csrc/quant/eight/params.h, which says what each field means."""

    type: int
    rows: int
    stride: int
    row_shift: int
    scale_stride: int
    step_stride: int


class Kernel(NamedTuple):
    """A way to run a product, once its factors are ready."""

    microseconds: float
    launcher: str
    # The launcher's fields after the product.
    fields: tuple[Any, ...]
    label: str
    shared_bytes: int
    # Whether it sums the weight's rows itself, for the input's zero points.
    sums_weight: bool = False
    # The size of its table of scales, if the launcher has a field for one.
    table_floats: int | None = None


class Factors(NamedTuple):
    problem: Problem
    x: FactorLayout
    weight: FactorLayout
    # Empty, unless either factor's rows must be aligned first.
    copies: tuple[Operand, ...]

    @property
    def is_integer(self) -> bool:
        return self.problem.x.dtype == torch.int8

    @property
    def is_stepwise(self) -> bool:
        return bool(self.x.step_stride or self.weight.step_stride)

    @property
    def has_zero_points(self) -> bool:
        return self.problem.x.has_zero_points or self.problem.weight.has_zero_points

    def preparation(self, kernel: Kernel) -> tuple[float, int]:
        """The microseconds and the scratch bytes of the copies and row sums before the kernel."""
        m, n, k, x, weight = self.problem[:5]
        summed = [m] * weight.has_zero_points + [n] * (x.has_zero_points and not kernel.sums_weight)
        time = repack_time(*self.copies) + sum(
            _LAUNCH_US + rows * k / _BYTES_PER_US for rows in summed
        )
        words = sum(summed) + (kernel.table_floats or 0)
        return time, sum(copy.copied_elements for copy in self.copies) + 4 * words

    def step_scale_bytes(self, columns: int) -> int:
        """Of one step in the `ScaleRing`, where so many columns have scales of their own."""
        return self.is_stepwise * 4 * (128 + columns + 8)

    def launch(self, kernel: Kernel) -> "EightLaunch":
        problem = self.problem
        types = TYPE_CODES[problem.out_dtype], TYPE_CODES[problem.dtype]
        return EightLaunch(self.x, self.weight, self.copies, problem.k, *types, kernel)


class EightLaunch(NamedTuple):
    x: FactorLayout
    weight: FactorLayout
    copies: tuple[Operand, ...]
    depth: int
    out_type: int
    bias_type: int
    kernel: Kernel

    def __str__(self) -> str:
        return self.kernel.label

    def run(self, device: int, product: Product) -> None:
        x_layout, w_layout, copies, k, out_type, bias_type, kernel = self
        out, (x, x_scale, x_zero), (w, w_scale, w_zero), bias, activation, out_scale = product
        if copies:
            x, w = repacked(device, (x, copies[0]), (w, copies[1]))
        x_sums = w_sums = None
        if w_zero is not None:
            x_sums = row_sums(device, x, x_layout.rows, k, x_layout.stride)
        if x_zero is not None and not kernel.sums_weight:
            w_sums = row_sums(device, w, w_layout.rows, k, w_layout.stride)
        fields = (
            (x, x_scale, x_zero, x_sums, x_layout),
            (w, w_scale, w_zero, w_sums, w_layout),
            (out, bias, out_scale, ACTIVATIONS[activation].code, out_type, bias_type),
            k,
        )
        if (floats := kernel.table_floats) is None:
            launch(kernel.launcher, device, fields, *kernel.fields)
        else:
            table = scratch(device, floats, torch.float32) if floats else None
            launch(kernel.launcher, device, fields, table, *kernel.fields)


def factors_of(problem: Problem) -> Factors | None:
    """None if the kernels cannot take the problem."""
    m, n, k, x, weight = problem[:5]
    if x.dtype == weight.dtype == torch.int8:
        largest_term = (255 if x.has_zero_points else 128) * (
            255 if weight.has_zero_points else 128
        )
        if k * largest_term >= 2**31 or _across(x, k) > 1 or _across(weight, k) > 1:
            return None
    elif not all(f.dtype.itemsize == 1 and f.dtype.is_floating_point for f in (x, weight)):
        return None
    operands, layouts = [], []
    for factor, rows in ((x, m), (weight, n)):
        (height, width), across = factor.block, _across(factor, k)
        shift = _ALL_ROWS_SHIFT if height == WHOLE or height >= rows else height.bit_length() - 1
        if (shift < _ALL_ROWS_SHIFT and height != 1 << shift) or (
            across > 1 and width != STEP_DEPTH
        ):
            return None
        placement = (rows, k), (factor.stride, 1), factor.aligned
        operands.append(describe(*placement, (1, rows, k), itemsize=1, transposable=False))
        stride, code = operands[-1].layout.stride, TYPE_CODES[factor.dtype]
        layouts.append(FactorLayout(code, rows, stride, shift, across, int(across > 1)))
    copies = tuple(operands) if any(operand.copied_elements for operand in operands) else ()
    return Factors(problem, layouts[0], layouts[1], copies)


def _across(factor: Factor, k: int) -> int:
    """The scales along a row."""
    return 1 if factor.block[1] == WHOLE else ceil_div(k, factor.block[1])
