"""The teaching steps `naive` and `im2col`, which run only when `algorithm=` names them."""

from collections.abc import Iterator
from typing import NamedTuple

from hpc_ops.conv import staging
from hpc_ops.conv.formats import NCHW, NHWC
from hpc_ops.conv.geometry import Geometry
from hpc_ops.conv.problem import FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT, Call, Offer, Problem
from hpc_ops.conv.routes.products import Matrix, best_products
from hpc_ops.elementwise.copying import copy
from hpc_ops.gemm.problem import Product
from hpc_ops.runtime.activations import ACTIVATIONS
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import DTYPE_CODES
from hpc_ops.runtime.library import launch

# In the order of `Written` in csrc/conv/steps/steps.h.
_NAIVE_PASSES = FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT
_NAIVE_PRODUCTS_PER_US, _UNFOLDED_PER_US = 300_000, 60_000


class Naive(NamedTuple):
    geometry: Geometry
    written: int

    def run(self, device: int, call: Call) -> None:
        x, weight, y, bias, residual, kept, activation, x_grad, weight_grad = call
        tensors = x_grad if x is None else x, weight_grad if weight is None else weight, y
        fusion = bias, residual, kept, ACTIVATIONS[activation].code
        launch("conv_naive", device, *tensors, fusion, *self, DTYPE_CODES[y.dtype])

    def __str__(self) -> str:
        return "direct"


class Im2col(NamedTuple):
    """The forward pass, as a product for each group: [pixels, depth] @ [filters, depth].mT."""

    card: Card
    problem: Problem

    def run(self, device: int, call: Call) -> None:
        x, weight, y, bias, residual, kept, activation, _, _ = call
        assert x is not None and weight is not None
        g, dtype = self.problem.geometry, y.dtype
        groups, pixels, filters = g.groups, g.out_pixels, g.group_filters
        depth = g.group_channels * g.taps
        columns = x.new_empty(groups * depth * pixels)
        launch("conv_unfold", device, x, columns, g, DTYPE_CODES[dtype])

        left, right = (
            Matrix.dense(groups, depth, pixels).transposed,
            Matrix.dense(groups, filters, depth),
        )
        out = in_y = Matrix.dense(groups, pixels, filters)
        results = [y, kept]
        if groups > 1:
            in_y = Matrix(out.shape, (filters, g.filters, 1))
            results = [None if each is None else y.new_empty(y.numel()) for each in results]
        addend = None if residual is None else in_y
        if groups > 1 and bias is not None:  # A batch of products shares its bias.
            addend = addend or Matrix(out.shape, (filters, 0, 1))
            residual, bias = bias if residual is None else residual + bias[:, None, None], None
        kinds = dtype, dtype, self.problem.tf32, bias is not None, activation is not None
        plan = best_products(self.card, left, right, addend, *kinds)[0].plan
        sums, before = (None if each is None else out.of(each) for each in results)
        assert sums is not None
        added = addend.of(residual) if addend and residual is not None else None
        factors = left.of(columns), right.of(weight)
        plan.config.run(device, Product(sums, before, *factors, bias, added, 1.0, 1.0, activation))
        for target, result in ((y, sums), (kept, before)) if groups > 1 else ():
            if target is not None and result is not None:
                copy(in_y.of(target), result)

    def __str__(self) -> str:
        return "unfolded"


def offers(card: Card, problem: Problem) -> Iterator[Offer]:
    g = problem.geometry
    if problem.kind in _NAIVE_PASSES:
        naive = Naive(g, _NAIVE_PASSES.index(problem.kind))
        time = 20 + g.products / _NAIVE_PRODUCTS_PER_US
        yield staging.offer(
            problem, "naive", naive, time, x=NCHW, y=NCHW, weight=NCHW, on_request=True
        )
    if problem.kind == FORWARD and g.channels * g.taps < 2**31:
        unfolded = g.channels * g.taps * g.out_pixels
        yield staging.offer(
            problem,
            "im2col",
            Im2col(card, problem),
            10 + unfolded / _UNFOLDED_PER_US,
            x=NCHW,
            y=NHWC,
            weight=NCHW,
            workspace_bytes=unfolded * problem.dtype.itemsize,
            on_request=True,
        )
