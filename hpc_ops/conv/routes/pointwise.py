"""`pointwise`: a 1x1 convolution is a dense product, in either memory format."""

from collections.abc import Iterator
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from hpc_ops.conv import staging
from hpc_ops.conv.formats import NCHW, NHWC
from hpc_ops.conv.problem import FORWARD, GRADIENTS, INPUT_GRADIENT, Call, Offer, Problem
from hpc_ops.conv.repacking import PartialSum, axis, partial_sum
from hpc_ops.conv.routes.products import Matrix, best_products
from hpc_ops.gemm.problem import Product
from hpc_ops.runtime.cards import Card

MOST_OFFERS = 3
_BYTES_PER_US = 2_850_000
# Measured on networks' layers, against the products' own models.
_SLOWDOWNS = {"few_rows": 1.16, "pipelined": 1.03}
_X, _WEIGHT, _Y, _BIAS, _RESIDUAL, _, _, _X_GRAD, _WEIGHT_GRAD = range(len(Call._fields))


class Operand(NamedTuple):
    # The tensor's place in the `Call`.
    place: int
    matrix: Matrix


class Form(NamedTuple):
    """out = left @ right.mT + addend"""

    # Its place in the `Call`.
    out: int
    left: Operand
    right: Operand
    addend: Operand | None = None
    has_bias: bool = False
    # If `out` is a batch of sums that remain to be added up.
    partials: PartialSum | None = None


class Multiplication(NamedTuple):
    form: Form
    name: str
    product: Any

    def run(self, device: int, call: Call) -> None:
        tensors: Any = call
        out, left, right, addend, has_bias, partials = self.form
        result = partials.empty(call.y) if partials else tensors[out]
        # The product's plan holds the sizes and strides, and takes only addresses from the rest.
        added = None if addend is None else addend.matrix.of(tensors[addend.place])
        factors, bias = (tensors[left.place], tensors[right.place]), call.bias if has_bias else None
        product = Product(result, call.kept, *factors, bias, added, 1.0, 1.0, call.activation)
        self.product.run(device, product)
        if partials:
            partials(device, result, tensors[out], None)

    def __str__(self) -> str:
        return self.name


def offers(card: Card, problem: Problem) -> Iterator[Offer]:
    g, dtype = problem.geometry, problem.dtype
    if problem.kind == GRADIENTS or not g.is_pointwise or g.groups > 1:
        return
    formats = problem.x_grad if problem.kind == INPUT_GRADIENT else problem.y
    form = _planar(problem) if formats == NCHW else None
    format, form = (NCHW, form) if form else (NHWC, _channels_last(problem))
    _, left, right, addend, has_bias, partials = form
    factors = left.matrix, right.matrix, addend.matrix if addend else None
    kinds = dtype, torch.float32 if partials else dtype, problem.tf32, has_bias, problem.activated
    products = best_products(card, *factors, *kinds)
    # Their models expect some of a large output to stay in L2. Plans keep their order.
    least = (g.x_elements + g.y_elements) * dtype.itemsize / _BYTES_PER_US
    slowed = ((time * _SLOWDOWNS.get(plan.algorithm, 1.06), plan) for time, plan in products)
    timed = [(max(time, least + 0.01 * time), plan) for time, plan in slowed]
    for time, plan in sorted(timed, key=itemgetter(0))[:MOST_OFFERS]:
        yield staging.offer(
            problem,
            "pointwise",
            Multiplication(form, plan.name, plan.config),
            time + (partials.microseconds if partials else 0),
            x=format,
            y=format,
            weight=NCHW,
            workspace_bytes=plan.workspace_bytes + (partials.workspace_bytes if partials else 0),
            shared_bytes=plan.shared_bytes,
        )


def _channels_last(problem: Problem) -> Form:
    g = problem.geometry
    x, y = Matrix.dense(1, g.pixels, g.channels), Matrix.dense(1, g.pixels, g.filters)
    weight = Matrix.dense(1, g.filters, g.channels)
    if problem.kind == FORWARD:
        addend = None if problem.residual is None else Operand(_RESIDUAL, y)
        return Form(_Y, Operand(_X, x), Operand(_WEIGHT, weight), addend, problem.biased)
    if problem.kind == INPUT_GRADIENT:
        return Form(_X_GRAD, Operand(_Y, y), Operand(_WEIGHT, weight.transposed))
    return Form(_WEIGHT_GRAD, Operand(_Y, y.transposed), Operand(_X, x.transposed))


def _planar(problem: Problem) -> Form | None:
    """A product for each image."""
    g = problem.geometry
    batch, plane = g.batch, g.height * g.width
    x, y = Matrix.dense(batch, g.channels, plane), Matrix.dense(batch, g.filters, plane)
    weight = Matrix.dense(batch, g.filters, g.channels, shared=True)
    if problem.kind == INPUT_GRADIENT:
        factors = Operand(_WEIGHT, weight.transposed), Operand(_Y, y.transposed)
        return Form(_X_GRAD, *factors)
    if problem.kind != FORWARD:
        partials = None
        if batch > 1:
            if 2 * g.weight_elements > plane * (g.channels + g.filters):
                return None  # The images' own sums would outweigh the images.
            partials = partial_sum([axis(g.weight_elements, 1)], batch, problem.dtype)
        return Form(_WEIGHT_GRAD, Operand(_Y, y), Operand(_X, x), partials=partials)
    addend = None if problem.residual is None else Operand(_RESIDUAL, y)
    if problem.biased:
        if addend:
            return None
        # The product's own bias runs the other way.
        addend = Operand(_BIAS, Matrix(y.shape, (0, 1, 0)[-len(y.shape) :]))
    return Form(_Y, Operand(_WEIGHT, weight), Operand(_X, x.transposed), addend)
