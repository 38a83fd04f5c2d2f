"""`winograd`: F(2x2, 3x3), as two transforms around a batch of 16 dense products in fp32.

It multiplies 2.25 times less and moves about five times more, so it pays only where products are
dear: in true fp32, with hundreds of channels.
"""

from functools import lru_cache
from typing import NamedTuple

import torch

from hpc_ops.conv import staging
from hpc_ops.conv.formats import NHWC
from hpc_ops.conv.geometry import Geometry
from hpc_ops.conv.problem import FORWARD, INPUT_GRADIENT, Call, Offer, Problem
from hpc_ops.gemm import planning as gemm_planning
from hpc_ops.gemm import problem as gemm
from hpc_ops.runtime.activations import ACTIVATIONS
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import DTYPE_CODES, ceil_div
from hpc_ops.runtime.library import launch

_POINTS = 16
# The kernels count tiles' channels in 32 bits.
_MAX_ELEMENTS = 2**30
# With fewer channels or filters in a group, the transforms' traffic outweighs all that is saved.
_PAYING_CHANNELS = 96
_TRANSFORM_LAUNCHES_US, _TRANSFORMED_BYTES_PER_US = 3.0, 2_950_000


class FilterStrides(NamedTuple):
    offset: int
    group: int
    filter: int
    channel: int
    row: int
    column: int


class Winograd(NamedTuple):
    card: Card
    # Of the forward pass or, for the input gradient, of the convolution that it amounts to.
    geometry: Geometry
    strides: FilterStrides
    size: gemm.Size

    def run(self, device: int, call: Call) -> None:
        x, weight, y, bias, residual, kept, activation, x_grad, _ = call
        source, out = (y, x_grad) if x is None else (x, y)
        batch, m, n, k = self.size
        tiles, filters, products = (
            y.new_empty((batch, *shape), dtype=torch.float32) for shape in ((m, k), (n, k), (m, n))
        )
        operands = source, weight, self.geometry, self.strides, DTYPE_CODES[y.dtype]
        launch("conv_winograd_spread", device, operands, tiles, filters)
        product = gemm.Product(products, None, tiles, filters, None, None, 1.0, 0.0, None)
        _best_product(self.card, self.size).plan.config.run(device, product)
        fusion = bias, residual, kept, ACTIVATIONS[activation].code
        launch("conv_winograd_fold", device, operands, products, out, fusion)

    def __str__(self) -> str:
        return "2x2"


@lru_cache(256)
def _best_product(card: Card, size: gemm.Size) -> gemm.Offer:
    batch, m, n, k = size
    tiles, filters = (((batch, rows, k), (rows * k, k, 1), True) for rows in (m, n))
    types = torch.float32, torch.float32
    ranked = gemm_planning.ranked_offers(card, tiles, filters, None, *types, False, False, False)
    return next(offer for offer in ranked if not (offer.plan.vendor or offer.plan.on_request))


def _as_forward(problem: Problem) -> tuple[Geometry, FilterStrides]:
    g = problem.geometry
    by_filter, by_channel, by_row, by_column = problem.weight_strides
    by_group = g.group_filters * by_filter
    if problem.kind == FORWARD:
        return g, FilterStrides(0, by_group, by_filter, by_channel, by_row, by_column)
    sizes = g.batch, g.filters, g.out_height, g.out_width, g.channels, g.height, g.width
    turned = Geometry._make((*sizes, *g[len(sizes) :]))._replace(
        pad_h=2 - g.pad_h, pad_w=2 - g.pad_w
    )
    last_tap = 2 * (by_row + by_column)
    return turned, FilterStrides(last_tap, by_group, by_channel, by_filter, -by_row, -by_column)


def offers(card: Card, problem: Problem) -> list[Offer]:
    g = problem.geometry
    window = g.kernel_h, g.kernel_w, g.stride_h, g.stride_w, g.dilation_h, g.dilation_w
    if problem.kind not in (FORWARD, INPUT_GRADIENT) or window != (3, 3, 1, 1, 1, 1):
        return []
    g, strides = _as_forward(problem)
    tiles = g.batch * ceil_div(g.out_height, 2) * ceil_div(g.out_width, 2)
    if tiles * max(g.channels, g.filters) >= _MAX_ELEMENTS:
        return []
    size = gemm.Size(_POINTS * g.groups, tiles, g.group_filters, g.group_channels)
    workspace = 4 * size.batch * (size.m * (size.n + size.k) + size.n * size.k)
    moved = workspace + (g.x_elements + g.y_elements + g.weight_elements) * problem.dtype.itemsize
    time = _TRANSFORM_LAUNCHES_US + moved / _TRANSFORMED_BYTES_PER_US
    # Planning the product takes long, so that waits for the first run unless the plan may win.
    is_true_fp32 = problem.dtype == torch.float32 and not problem.tf32
    may_pay = is_true_fp32 and min(size.n, size.k) >= _PAYING_CHANNELS
    time += _best_product(card, size).microseconds if may_pay else time + g.products / 1e8
    config = Winograd(card, g, strides, size)
    return [
        staging.offer(
            problem,
            "winograd",
            config,
            time,
            x=NHWC,
            y=NHWC,
            workspace_bytes=workspace,
            on_request=not may_pay,
        )
    ]
