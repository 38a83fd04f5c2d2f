"""Chooses between the fused kernels and separate products, by their modelled times."""

import math
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from hpc_ops.elementwise.gating import run_gate
from hpc_ops.gemm.execution import run_product
from hpc_ops.gemm.gated import streamed
from hpc_ops.gemm.gated.tilings import ranked_tilings, shared_bytes
from hpc_ops.gemm.operands import (
    ABSENT,
    ALIGNED_ELEMENTS,
    Operand,
    describe,
    placement,
    repack_time,
    repacked,
)
from hpc_ops.gemm.planning import ranked_offers
from hpc_ops.gemm.problem import Offer, Placement, Size
from hpc_ops.gemm.routes.dense.tilings import Tiling
from hpc_ops.runtime.activations import ACTIVATIONS
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import DTYPE_CODES
from hpc_ops.runtime.library import launch
from hpc_ops.runtime.planner import Planner
from hpc_ops.runtime.plans import Plan

# The result and, if they are kept, the gates and the ups. Under one weight the gates hold both.
Outputs = tuple[Tensor, Tensor | None, Tensor | None]

_COMPOSED = Plan("composed", "no fused kernel takes this dtype or width")
_GATE_LAUNCH_US, _BYTES_PER_US = 1.8, 3e6


class FusedLaunch(NamedTuple):
    size: Size
    x: Operand
    gate: Operand
    up: Operand | None
    # The Hopper kernel's tiling, or the streamed kernel's warps.
    cut: Tiling | int

    def __str__(self) -> str:
        return f"{self.cut}warps" if isinstance(self.cut, int) else str(self.cut)


def _propose(
    card: Card, x: Placement, gate: Placement, up: Placement | None, dtype: torch.dtype
) -> list[Plan]:
    rows, k = gate[0]
    size = Size(1, math.prod(x[0][:-1]), rows if up else rows // 2, k)
    if dtype.itemsize != 2 or size.n % ALIGNED_ELEMENTS or 0 in size:
        return [_COMPOSED]
    time = _GATE_LAUNCH_US + 6 * size.m * size.n / _BYTES_PER_US
    for weight in (gate, up) if up else (gate,):
        products = ranked_offers(card, x, weight, None, dtype, dtype, False, False, False)
        if all(offer.plan.vendor for offer in products):
            return [Plan("composed", products[0].plan.reason)]
        time += products[0].microseconds
    composed = Plan("composed", f"modelled at {time:.1f} us", None, 4 * size.m * size.n)
    offers = [Offer(time, composed)]

    def rows_of(tensor: Placement) -> Operand:
        return describe(*tensor, (1, math.prod(tensor[0][:-1]), k), transposable=False)

    operands = rows_of(x), rows_of(gate), rows_of(up) if up else None
    copying = repack_time(*operands)
    workspace = 2 * sum(operand.copied_elements for operand in operands if operand)
    for microseconds, tiling in ranked_tilings(card, size) if card.is_hopper else ():
        time, config = microseconds + copying, FusedLaunch(size, *operands, tiling)
        plan = Plan("fused", f"modelled at {time:.1f} us", config, workspace, shared_bytes(tiling))
        offers.append(Offer(time, plan))
    if size.m <= streamed.ROWS and k % ALIGNED_ELEMENTS == 0:
        # No rival reads weights faster, so only a lone block's time or a copy ranks it lower.
        config = FusedLaunch(size, *operands, streamed.warps(card, 2 * size.n, k, grouped=False))
        plan = Plan("streamed", "with so few rows, only the weights take time", config, workspace)
        reading = 4 * size.n * k / _BYTES_PER_US if copying else 0
        offers.append(Offer(copying + max(streamed.least_time(k), reading), plan))
    return [offer.plan for offer in sorted(offers, key=attrgetter("microseconds"))]


planner = Planner("gated_linear", _propose)


def run_gated(
    outputs: Outputs,
    x: Tensor,
    gate: Tensor,
    up: Tensor | None,
    activation: str,
    keep: bool,
    algorithm: str | None,
) -> None:
    if not outputs[0].numel():
        return
    device, dtype = x.get_device(), x.dtype
    up_placement = None if up is None else placement(up)
    fused = planner(device, algorithm, placement(x), placement(gate), up_placement, dtype).config
    if fused is None:
        out, gates, ups = outputs
        ups = None if up is None else _projected(x, up, ups)
        run_gate(out, _projected(x, gate, gates), ups, activation, None)
        return
    size, x_operand, gate_operand, up_operand, cut = fused
    x, gate, up = repacked(device, (x, x_operand), (gate, gate_operand), (up, up_operand))
    weights = (gate, gate_operand.layout), (up, up_operand.layout) if up_operand else ABSENT
    output = (*outputs, ACTIVATIONS[activation].code), DTYPE_CODES[dtype]
    if isinstance(cut, int):
        rows = (x, x_operand.layout.stride), None, (None, 1, size.m)
        launch("streamed_product", device, *rows, *weights, *output, size.n, size.k, cut, False)
    else:
        launch("gated_linear_sm90", device, (x, x_operand.layout), *weights, *output, size, cut)


def _projected(x: Tensor, weight: Tensor, out: Tensor | None) -> Tensor:
    if out is None:
        out = x.new_empty(*x.shape[:-1], weight.shape[0])
    run_product((out, None), x, weight, None, None, 1.0, 1.0, None, False, None, None)
    return out
