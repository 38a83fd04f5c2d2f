"""A weight-only product as its kernels see it. csrc/quant/weights/params.h explains the words."""

from typing import Any, NamedTuple

from hpc_ops.gemm.operands import Operand, describe, repack_time, repacked
from hpc_ops.gemm.problem import Size
from hpc_ops.gemm.routes.few_rows.cuts import Cut
from hpc_ops.quant.formats import INT4, RUN, STORED_AS, scale_shape, stored_width
from hpc_ops.quant.problem import TYPE_CODES, Factor, Offer, Problem, Product
from hpc_ops.runtime.activations import ACTIVATIONS
from hpc_ops.runtime.layout import DTYPE_CODES, PACK_BYTES
from hpc_ops.runtime.library import launch
from hpc_ops.runtime.plans import Plan

UNIT = 4 * RUN
# The kernels index the scales in 32 bits, and count a little past K in them too.
_MOST_SCALES = 2**31 - 1
_MOST_DEPTH = 2**30


class Shape(NamedTuple):
    """Fills a `Shape` of csrc/quant/weights/params.h."""

    size: Size
    dtype: int
    format: int
    x_stride: int
    weight_stride: int
    block_rows: int
    block_depth: int


class Split(NamedTuple):
    """Fills a `Split` of csrc/quant/weights/params.h."""

    cut: Cut
    turns: int

    def __str__(self) -> str:
        cut, turns = self
        return f"{cut.tile_tokens}tx{cut.tile_rows}/split{cut.cluster}x{turns}"


class Kernel(NamedTuple):
    microseconds: float
    name: str
    label: str
    # The launcher's fields after the product.
    fields: tuple[Any, ...]
    shared_bytes: int
    # The size of the fp32 workspace, for a launcher that ends in one.
    partial_sums: int | None = None


class WeightsLaunch(NamedTuple):
    launcher: str
    shape: Shape
    # Empty, unless either factor's rows must be aligned first.
    copies: tuple[Operand, ...]
    out_type: int
    bias_type: int
    kernel: Kernel

    def __str__(self) -> str:
        return self.kernel.label

    def run(self, device: int, product: Product) -> None:
        launcher, shape, copies, out_type, bias_type, kernel = self
        out, (x, _, _), (weight, scale, zero_point), bias, activation, out_scale = product
        if copies:
            x, weight = repacked(device, (x, copies[0]), (weight, copies[1]))
        output = out, bias, out_scale, ACTIVATIONS[activation].code, out_type, bias_type
        fields, floats = kernel.fields, kernel.partial_sums
        if floats is not None:
            fields += (scale.new_empty(floats) if floats and scale is not None else None,)
        launch(launcher, device, (x, weight, scale, zero_point, output, shape), *fields)


class Factors(NamedTuple):
    problem: Problem
    shape: Shape
    x: Operand
    weight: Operand
    is_int4: bool
    # Whether the scales change within a unit of K.
    is_fine: bool
    # All that the product must read and write.
    moved_bytes: int

    def offer(self, kernel: Kernel) -> Offer:
        problem, shape, x, weight, *_ = self
        copied_bytes = 2 * x.copied_elements + weight.copied_elements
        copies = (x, weight) if copied_bytes else ()
        types = TYPE_CODES[problem.out_dtype], TYPE_CODES[problem.dtype]
        config = WeightsLaunch(f"quant_weights_{kernel.name}", shape, copies, *types, kernel)
        time = kernel.microseconds + repack_time(*copies)
        reason, scratch = (
            f"modelled at {time:.1f} us",
            copied_bytes + 4 * (kernel.partial_sums or 0),
        )
        return Offer(
            time, Plan(f"weights_{kernel.name}", reason, config, scratch, kernel.shared_bytes)
        )


def factors_of(problem: Problem, in_whole_packs: bool) -> Factors | None:
    """None if the kernels cannot take the problem.

    A kernel that reads `in_whole_packs` needs zeros in a row's last 16 bytes, where K ends sooner.
    """
    m, n, k, x, weight, _, out_dtype, *_ = problem
    down, across = scale_shape(n, k, weight.block)
    block_rows, block_depth = min(weight.block[0], n) or n, min(weight.block[1], k) or k
    if x.dtype.itemsize != 2 or (across > 1 and block_depth % RUN):
        return None
    if down * across > _MOST_SCALES or k > _MOST_DEPTH:
        return None
    width = stored_width(weight.dtype, k)
    tokens, codes = _operand(x, m, k, in_whole_packs), _operand(weight, n, width, in_whole_packs)
    if any(operand.copied_elements and not operand.source for operand in (tokens, codes)):
        return None
    kinds = DTYPE_CODES[x.dtype], STORED_AS[weight.dtype].code
    strides = tokens.layout.stride, codes.layout.stride
    shape = Shape(Size(1, m, n, k), *kinds, *strides, block_rows, block_depth)
    moved = n * width + down * across * (4 + weight.has_zero_points)
    moved += m * (2 * k + n * out_dtype.itemsize)
    is_fine = across > 1 and block_depth % UNIT > 0
    return Factors(problem, shape, tokens, codes, weight.dtype == INT4.dtype, is_fine, moved)


def _operand(factor: Factor, rows: int, columns: int, in_whole_packs: bool) -> Operand:
    itemsize = factor.dtype.itemsize
    serves = factor.aligned and not (in_whole_packs and columns * itemsize % PACK_BYTES)
    place = (rows, columns), (factor.stride, 1), serves
    return describe(*place, (1, rows, columns), itemsize=itemsize, transposable=False)
