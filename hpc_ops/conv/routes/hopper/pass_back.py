"""Both gradients of a pointwise convolution by one kernel, which reads each tensor once.

It is the weight gradient's kernel on the transposed problem, with a warpgroup to spare.
"""

from typing import NamedTuple

from hpc_ops.conv.formats import NHWC
from hpc_ops.conv.problem import WEIGHT_GRADIENT, Call, Problem
from hpc_ops.conv.routes.hopper import costs
from hpc_ops.conv.routes.hopper.correlation import Correlation, Correlations, most_teams
from hpc_ops.conv.routes.hopper.gather import Gathers
from hpc_ops.conv.routes.hopper.operands import LINE_BYTES, SIDE, SQUARE_BYTES, FilterLayout
from hpc_ops.conv.routes.hopper.tilings import CORRELATION_HEADER_BYTES
from hpc_ops.runtime.layout import ceil_div
from hpc_ops.runtime.library import launch

# A block must hold all of them, in two strips at most.
_MAX_FILTERS = 6 * SIDE


class PassBack(NamedTuple):
    correlation: Correlation
    filters: FilterLayout
    shared_bytes: int

    def run(self, device: int, call: Call) -> None:
        correlation, extra = self.correlation, [(call.weight, call.x_grad, self.filters)]
        operands = call.y, call.x, call.weight_grad, correlation.partials(call.y)
        launch("conv_correlate_sm90", device, *operands, correlation.plan, extra)

    @property
    def workspace_bytes(self) -> int:
        return self.correlation.workspace_bytes

    def __str__(self) -> str:
        return f"fused {self.correlation}"


def timed(gathers: Gathers, problem: Problem) -> list[tuple[float, PassBack]]:
    g, card = problem.geometry, gathers.card
    is_plain = g.is_pointwise and g.groups == 1 and problem.dtype.itemsize == 2
    is_dense = gathers.is_packed and not (gathers.images.copy or gathers.filters.copy)
    if not (is_plain and is_dense) or g.filters > _MAX_FILTERS:
        return []
    turned = g._replace(channels=g.filters, filters=g.channels)
    ways = Correlations(
        card, problem._replace(kind=WEIGHT_GRADIENT, geometry=turned, x=NHWC, y=NHWC)
    )
    traffic = ways.traits.traffic._replace(
        written=2 * g.x_elements, writes_straddle=gathers.traits.traffic.writes_straddle
    )
    depth, found = ceil_div(g.filters, SIDE), []
    for cut in ways.cuts:
        squares, channel_teams, strip_teams, *_ = tiling = cut.tiling
        has_spare_team = channel_teams * strip_teams < most_teams(problem, squares)
        fixed_bytes = CORRELATION_HEADER_BYTES + channel_teams * depth * SQUARE_BYTES
        stage_bytes = tiling.stage_lines * LINE_BYTES
        stages = min((card.shared_bytes - fixed_bytes) // stage_bytes, tiling.stages)
        if not has_spare_team or squares * strip_teams < depth or stages < 3:
            continue
        most = min(max(card.multiprocessors // cut.tiles, 1), cut.steps)
        for splits in {most, ceil_div(most, 2), ceil_div(most, 4)}:
            way = ways.way(cut._replace(tiling=tiling._replace(stages=stages)), splits)
            config = ways.config(way, passes_back=True)
            plan = config.plan._replace(
                out_channel_stride=1, in_channel_stride=g.channels, is_packed=False
            )
            time = costs.pass_back_time(way.load, way.tiling, cut.steps, depth, traffic)
            shared_bytes = fixed_bytes + plan.tiling.stages * stage_bytes
            fused = PassBack(config._replace(plan=plan), gathers.filters.layout, shared_bytes)
            found.append((time, fused))
    return found
