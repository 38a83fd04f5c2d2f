"""Plans for the kernel of the weight's gradient."""

from collections.abc import Iterator
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from hpc_ops.conv.problem import Call, Problem
from hpc_ops.conv.routes.hopper import costs
from hpc_ops.conv.routes.hopper.operands import (
    SIDE,
    Arithmetic,
    Channels,
    Extent,
    Images,
    Method,
    Rearrangement,
    arithmetic_of,
    format_of,
    images_of,
    rearranged,
)
from hpc_ops.conv.routes.hopper.tilings import (
    CORRELATION_HEADER_BYTES,
    MAX_STAGES,
    CorrelationTiling,
)
from hpc_ops.conv.routes.hopper.walks import PixelWalk, Reach, forward_reach, walk_over
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import ceil_div
from hpc_ops.runtime.library import launch

# Inputs this large would push the partial sums out of L2, and do not stay there themselves.
_STREAMED_BYTES = 24 * 2**20
# With more in flight, memory is read in a worse order.
_STREAMED_LINES = 800


class KernelAxis(NamedTuple):
    taps: Extent
    dilation: int


class CorrelationPlan(NamedTuple):
    method: Method
    parts: int
    groups: int
    input_walk: PixelWalk
    grad_walk: PixelWalk
    input_channels: Channels
    grad_channels: Channels
    rows: KernelAxis
    columns: KernelAxis
    out_channel_stride: int
    in_channel_stride: int
    is_packed: bool
    tiling: CorrelationTiling


class Correlation(NamedTuple):
    plan: CorrelationPlan
    input_copy: Rearrangement | None
    grad_copy: Rearrangement | None
    partial_sums: int
    shared_bytes: int

    def run(self, device: int, call: Call) -> None:
        assert call.x is not None
        x, grad = rearranged(device, call.x, self.input_copy, call.y, self.grad_copy)
        operands = x, grad, call.weight_grad, self.partials(x)
        launch("conv_correlate_sm90", device, *operands, self.plan, [])

    def partials(self, like: Tensor) -> Tensor | None:
        return like.new_empty(self.partial_sums, dtype=torch.float32) if self.partial_sums else None

    @property
    def workspace_bytes(self) -> int:
        copies = self.input_copy, self.grad_copy
        return 4 * self.partial_sums + sum(copy.target_bytes for copy in copies if copy)

    def __str__(self) -> str:
        return str(self.plan.tiling)


class CorrelationCut(NamedTuple):
    """The gradient in tiles, not yet split along the pixels."""

    tiling: CorrelationTiling
    walks: tuple[PixelWalk, PixelWalk]
    tiles: int
    steps: int
    cost: costs.Cost


class CorrelationWay(NamedTuple):
    cut: CorrelationCut
    tiling: CorrelationTiling
    load: costs.Load


def most_teams(problem: Problem, squares: int) -> int:
    """That have registers for so many squares each."""
    return 2 if problem.dtype == torch.float32 or squares == 4 else 3


def _operands(problem: Problem, arithmetic: Arithmetic) -> tuple[Images, Images]:
    g = problem.geometry
    rest = g.groups, problem.dtype.itemsize, arithmetic
    x, y = format_of(problem.x), format_of(problem.y)
    return images_of(g.x_shape, x, *rest), images_of(g.y_shape, y, *rest)


class Correlations:
    """The ways to run one pass."""

    def __init__(self, card: Card, problem: Problem) -> None:
        g = problem.geometry
        self.card, self.problem = card, problem
        arithmetic = arithmetic_of(problem)
        self.input, self.grad = _operands(problem, arithmetic)
        # The kernel cuts TF32 values into two parts, unless copies can do so on their way.
        if arithmetic.method == Method.TF32 and self.input.copy and self.grad.copy:
            arithmetic = Arithmetic(Method.PARTS, 2)
            self.input, self.grad = _operands(problem, arithmetic)
        self.arithmetic = arithmetic
        self.rows = forward_reach(g.out_height, g.kernel_h, g.stride_h, g.pad_h, g.dilation_h)
        self.columns = forward_reach(g.out_width, g.kernel_w, g.stride_w, g.pad_w, g.dilation_w)
        self.strides = problem.weight_grad_strides
        self.is_packed = (self.strides[1] == 1 or g.taps == 1) and g.group_channels % 4 == 0
        self.copying = costs.copy_time(self.input.copy, self.grad.copy)

        value_bytes = arithmetic.parts * arithmetic.itemsize
        self.grad_bytes = g.y_elements * value_bytes
        traffic = costs.Traffic(
            min(g.pixels, g.out_pixels * g.taps) * g.channels * value_bytes + self.grad_bytes,
            g.weight_elements * problem.dtype.itemsize,
            self.input.straddles(arithmetic.itemsize) or self.grad.straddles(arithmetic.itemsize),
            False,
        )
        converts = arithmetic.method == Method.TF32
        terms = Arithmetic(Method.PARTS, 2).terms if converts else arithmetic.terms
        slow = self.input.slow_lines(arithmetic.itemsize), self.grad.slow_lines(arithmetic.itemsize)
        self.traits = costs.CorrelationTraits(traffic, *slow, terms, converts, not self.is_packed)
        self.cuts = [*self._cuts()]
        ways = (self.way(cut, splits) for cut in self.cuts for splits in self._splits(cut))
        timed = ((costs.time_alone(way.load, traffic), way) for way in ways)
        self.ranked = sorted(timed, key=itemgetter(0))

    def best(self, count: int) -> list[tuple[float, Correlation]]:
        return [(time + self.copying, self.config(way)) for time, way in self.ranked[:count]]

    def _walks(self, columns: Reach) -> tuple[PixelWalk, PixelWalk] | None:
        grid = (forward_reach(reach.positions, 1, 1, 0, 1) for reach in (self.rows, columns))
        over_input, over_grad = (
            walk_over(self.input, self.rows, columns),
            walk_over(self.grad, *grid),
        )
        return over_input and over_grad and (over_input, over_grad)

    def _cuts(self) -> Iterator[CorrelationCut]:
        g = self.problem.geometry
        widest = 3 if self.problem.dtype == torch.float32 else 4
        chunks = ceil_div(g.group_channels, SIDE)
        if walks := self._walks(self.columns):
            for squares in range(1, min(widest, g.taps * chunks) + 1):
                yield from self._teamed(walks, squares, False, ceil_div(g.taps * chunks, squares))
        if self.columns.can_reuse and g.dilation_w <= SIDE:
            row_loads = ceil_div(g.kernel_w, widest)
            if walks := self._walks(self.columns.with_padding(g.width)):
                squares = ceil_div(g.kernel_w, row_loads)
                yield from self._teamed(walks, squares, True, g.kernel_h * row_loads * chunks)

    def _teamed(
        self, walks: tuple[PixelWalk, PixelWalk], squares: int, reuses: bool, strips: int
    ) -> Iterator[CorrelationCut]:
        g = self.problem.geometry
        most = most_teams(self.problem, squares)
        box = SIDE + reuses * (squares - 1) * g.dilation_w
        steps, bands = ceil_div(walks[0].positions, SIDE), ceil_div(g.group_filters, SIDE)
        teams = [(count, 1) for count in range(1, min(most, bands) + 1)]
        teams += [(1, count) for count in range(2, min(most, strips) + 1)]
        room = self.card.shared_bytes - CORRELATION_HEADER_BYTES
        for channel_teams, strip_teams in teams:
            tiles = g.groups * ceil_div(bands, channel_teams) * ceil_div(strips, strip_teams)
            shape = squares, channel_teams, strip_teams, reuses, box
            lines = CorrelationTiling(*shape, 0, 1, False).stage_lines
            stages = min(room // (lines * SIDE * self.arithmetic.itemsize), MAX_STAGES)
            if stages >= 3:
                tiling = CorrelationTiling(*shape, stages, 1, False)
                cost = costs.correlation_step(self.traits, tiling, lines)
                yield CorrelationCut(tiling, walks, tiles, steps, cost)

    def _splits(self, cut: CorrelationCut) -> set[int]:
        blocks = self.card.multiprocessors
        most = min(blocks // cut.tiles, cut.steps)
        if most < 2:  # More waves may be fuller.
            return {1, *(min(n * blocks // cut.tiles, cut.steps) or 1 for n in (2, 4))}
        # A short sum is not worth all of the blocks.
        return {most, most // 2} | ({1, max(most // 4, 1)} if cut.steps < 4 * blocks else set())

    def way(self, cut: CorrelationCut, splits: int, runs_beside: bool = False) -> CorrelationWay:
        tiling = CorrelationTiling(*cut.tiling[:6], splits, runs_beside)
        load = costs.correlation_load(self.traits, tiling, cut.cost, cut.tiles, cut.steps)
        return CorrelationWay(cut, tiling, load)

    def config(self, way: CorrelationWay, passes_back: bool = False) -> Correlation:
        g, (cut, tiling, _) = self.problem.geometry, way
        walks, is_one_wave = cut.walks, cut.tiles * tiling.splits <= self.card.multiprocessors
        is_large = is_one_wave and tiling.splits > 1 and self.traits.traffic.read > _STREAMED_BYTES
        if is_large and self.arithmetic.parts == 1 and not tiling.runs_beside:
            stages = max(_STREAMED_LINES // tiling.stage_lines, 3 if passes_back else 4)
            tiling = tiling._replace(stages=min(stages, tiling.stages))
            # Among many stores, lines that are marked to go leave before all have read them.
            if not passes_back:
                walks = walks[0]._replace(streams=True), walks[1]._replace(streams=True)
        by_filter, by_channel, by_row, by_column = self.strides
        plan = CorrelationPlan(
            *self.arithmetic,
            g.groups,
            *walks,
            self.input.channels,
            self.grad.channels,
            KernelAxis(Extent(g.kernel_h, by_row), g.dilation_h),
            KernelAxis(Extent(g.kernel_w, by_column), g.dilation_w),
            by_filter,
            by_channel,
            self.is_packed,
            tiling,
        )
        squares = cut.tiles * tiling.channel_teams * tiling.strip_teams * tiling.squares
        partial_sums = tiling.splits * squares * SIDE * SIDE if tiling.splits > 1 else 0
        stage_bytes = tiling.stage_lines * SIDE * self.arithmetic.itemsize
        shared_bytes = CORRELATION_HEADER_BYTES + tiling.stages * stage_bytes
        return Correlation(plan, self.input.copy, self.grad.copy, partial_sums, shared_bytes)
