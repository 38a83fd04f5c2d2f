"""Both gradients in one plan, which copies the incoming gradient at most once.

The two kernels may also run side by side, each on some of the multiprocessors. They go through the
images in the same order, so what one reads of the incoming gradient is in L2 for the other. And
each fills the time in which the other starts and ends.
"""

from collections.abc import Iterator
from heapq import nsmallest
from operator import itemgetter
from typing import NamedTuple

from hpc_ops.conv.problem import Call
from hpc_ops.conv.routes.hopper import costs
from hpc_ops.conv.routes.hopper.correlation import (
    Correlation,
    CorrelationCut,
    Correlations,
    CorrelationWay,
)
from hpc_ops.conv.routes.hopper.gather import Gather, GatherCut, Gathers, GatherWay
from hpc_ops.conv.routes.hopper.operands import Rearrangement, rearranged
from hpc_ops.runtime.activations import ACTIVATIONS
from hpc_ops.runtime.layout import ceil_div
from hpc_ops.runtime.library import launch

# Each kernel's best cuts that are tried in pairs.
_PAIRED_CUTS = 3
# Of a share of the pixels that is worth a block.
_LEAST_STEPS = 5
_NO_FUSION = None, None, None, ACTIVATIONS[None].code


class Gradients(NamedTuple):
    gather: Gather
    correlation: Correlation
    shares_grad: bool

    def run(self, device: int, call: Call) -> None:
        gather, correlation, shares_grad = self
        x, weight, y, *_, x_grad, weight_grad = call
        assert x is not None and weight is not None
        grad, weight = rearranged(device, y, gather.pixel_copy, weight, gather.filter_copy)
        second = (grad, None) if shares_grad else (y, correlation.grad_copy)
        x, second_grad = rearranged(device, x, correlation.input_copy, *second)
        # Both are alive before either kernel starts, so that they cannot be the same memory.
        first_sums, second_sums = gather.partials(y), correlation.partials(y)
        outputs = x_grad, *_NO_FUSION, gather.is_packed
        launch("conv_gather_sm90", device, grad, weight, outputs, first_sums, gather.plan)
        operands = x, second_grad, weight_grad, second_sums
        launch("conv_correlate_sm90", device, *operands, correlation.plan, [])

    @property
    def workspace_bytes(self) -> int:
        copy = self.correlation.grad_copy
        saved = copy.target_bytes if copy and self.shares_grad else 0
        return self.gather.workspace_bytes + self.correlation.workspace_bytes - saved

    @property
    def shared_bytes(self) -> int:
        return max(self.gather.shared_bytes, self.correlation.shared_bytes)

    def __str__(self) -> str:
        joint = "beside" if self.correlation.plan.tiling.runs_beside else "then"
        return f"{self.gather} {joint} {self.correlation}"


def best(gathers: Gathers, correlations: Correlations, count: int) -> list[tuple[float, Gradients]]:
    if not (gathers.ranked and correlations.ranked):
        return []
    shares_grad = gathers.images.copy == correlations.grad.copy
    grad_copy: Rearrangement | None = None if shares_grad else correlations.grad.copy
    copying = gathers.copying + costs.copy_time(correlations.input.copy, grad_copy)
    (first_time, first), (second_time, second) = gathers.ranked[0], correlations.ranked[0]
    timed = [(first_time + second_time, first, second), *side_by_side(gathers, correlations)]
    return [
        (time + copying, Gradients(gathers.config(first), correlations.config(second), shares_grad))
        for time, first, second in nsmallest(count, timed, key=itemgetter(0))
    ]


def side_by_side(
    gathers: Gathers, correlations: Correlations, cuts: int = _PAIRED_CUTS
) -> Iterator[tuple[float, GatherWay, CorrelationWay]]:
    blocks, grad_bytes = gathers.card.multiprocessors, correlations.grad_bytes
    traffics = gathers.traits.traffic, correlations.traits.traffic
    first_alone, second_alone = gathers.ranked[0][1].load, correlations.ranked[0][1].load
    first_work, second_work = (load.blocks * load.time for load in (first_alone, second_alone))
    fair = blocks * second_work / (first_work + second_work)

    def first_score(cut: GatherCut) -> float:
        return max(cut.tiles / (blocks - fair) + 0.25, 1) * cut.cost.time

    def fair_way(cut: CorrelationCut) -> CorrelationWay:
        most = min((blocks - 1) // cut.tiles, ceil_div(cut.steps, _LEAST_STEPS))
        return correlations.way(cut, min(max(round(fair / cut.tiles), 1), most), True)

    def second_score(way: CorrelationWay) -> float:
        return way.load.time * max(way.load.blocks / fair, 1) + way.load.tail

    first_cuts = [gathers.ranked[0][1].cut, *nsmallest(cuts, gathers.cuts, key=first_score)]
    fair_ways = (fair_way(cut) for cut in correlations.cuts if cut.tiles < blocks)
    for cut, tiling, _ in nsmallest(cuts, fair_ways, key=second_score):
        near = max(tiling.splits // 6, 1)
        for splits in (tiling.splits - near, tiling.splits, tiling.splits + near):
            if not 0 < splits <= min(cut.steps, (blocks - 1) // cut.tiles):
                continue
            second, left = correlations.way(cut, splits, True), blocks - splits * cut.tiles
            timed = [
                (costs.time_together(first.load, second.load, traffics, grad_bytes), first, second)
                for each in first_cuts
                for first in gathers.ways(each, left)
            ]
            yield from nsmallest(1, timed, key=itemgetter(0))
