"""Plans for the kernel of the weight's gradient."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hpc_ops.conv.problem import Call, Problem
from hpc_ops.conv.routes.hopper import costs
from hpc_ops.conv.routes.hopper.operands import (
    LINE_BYTES,
    MAX_STAGES,
    SIDE,
    SQUARE_BYTES,
    Channels,
    Extent,
    Method,
    Rearrangement,
    arithmetic_of,
    format_of,
    images_of,
    rearranged,
)
from hpc_ops.conv.routes.hopper.walks import PixelWalk, Reach, forward_reach, walk_over
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import ceil_div, round_up
from hpc_ops.runtime.library import launch

_HEADER_BYTES = 1024


class Tiling(NamedTuple):
    """Fills a `CorrelationTiling`."""

    squares: int
    channel_teams: int
    strip_teams: int
    reuses: bool
    box_pixels: int
    stages: int
    splits: int

    @property
    def stage_bytes(self) -> int:
        strip = round_up(self.box_pixels, 8) * LINE_BYTES * (1 if self.reuses else self.squares)
        return self.channel_teams * SQUARE_BYTES + self.strip_teams * strip

    @property
    def shared_bytes(self) -> int:
        return _HEADER_BYTES + self.stages * self.stage_bytes

    def __str__(self) -> str:
        name = f"{self.channel_teams * SIDE}x{self.strip_teams}x{self.squares * SIDE}"
        return name + "/row" * self.reuses + f"/split{self.splits}" * (self.splits > 1)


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
    tiling: Tiling


class Correlation(NamedTuple):
    plan: CorrelationPlan
    input_copy: Rearrangement | None
    grad_copy: Rearrangement | None
    partial_sums: int

    def run(self, device: int, call: Call) -> None:
        assert call.x is not None
        x, grad = rearranged(device, call.x, self.input_copy, call.y, self.grad_copy)
        self.multiply(device, x, grad, call.weight_grad)

    def multiply(self, device: int, x: Tensor, grad: Tensor, out: Tensor | None) -> None:
        count = self.partial_sums
        partials = x.new_empty(count, dtype=torch.float32) if count else None
        launch("conv_correlate_sm90", device, x, grad, out, partials, self.plan)

    @property
    def workspace_bytes(self) -> int:
        copies = self.input_copy, self.grad_copy
        return 4 * self.partial_sums + sum(copy.target_bytes for copy in copies if copy)

    def __str__(self) -> str:
        return str(self.plan.tiling)


class _Layout(NamedTuple):
    walks: tuple[PixelWalk, PixelWalk]
    tiles: int


class Correlations:
    """The ways to run one pass."""

    def __init__(self, card: Card, problem: Problem) -> None:
        g, itemsize = problem.geometry, problem.dtype.itemsize
        self.card, self.problem = card, problem
        self.arithmetic = arithmetic = arithmetic_of(problem, sums_pixels=True)
        self.input = images_of(g.x_shape, format_of(problem.x), g.groups, itemsize, arithmetic)
        self.grad = images_of(g.y_shape, format_of(problem.y), g.groups, itemsize, arithmetic)
        self.rows = forward_reach(g.out_height, g.kernel_h, g.stride_h, g.pad_h, g.dilation_h)
        self.columns = forward_reach(g.out_width, g.kernel_w, g.stride_w, g.pad_w, g.dilation_w)
        self.strides = problem.weight_grad_strides
        self.is_packed = (self.strides[1] == 1) and g.group_channels % 4 == 0
        self.traits = costs.CorrelationTraits.of(problem, arithmetic, self.is_packed)

    def _walks(self, columns: Reach) -> tuple[PixelWalk, PixelWalk] | None:
        grid = (forward_reach(reach.positions, 1, 1, 0, 1) for reach in (self.rows, columns))
        over_input, over_grad = walk_over(self.input, self.rows, columns), walk_over(self.grad, *grid)
        return over_input and over_grad and (over_input, over_grad)

    def timed(self) -> Iterator[tuple[float, Tiling, _Layout]]:
        g = self.problem.geometry
        widest = 3 if self.arithmetic.parts > 1 else 4
        chunks = ceil_div(g.group_channels, SIDE)
        if walks := self._walks(self.columns):
            for squares in range(1, min(widest, g.taps * chunks) + 1):
                yield from self._timed(walks, squares, False, ceil_div(g.taps * chunks, squares))
        if self.columns.can_reuse and g.dilation_w <= SIDE:
            row_loads = ceil_div(g.kernel_w, widest)
            if walks := self._walks(self.columns.with_padding(g.width)):
                squares = ceil_div(g.kernel_w, row_loads)
                yield from self._timed(walks, squares, True, g.kernel_h * row_loads * chunks)

    def _timed(
        self, walks: tuple[PixelWalk, PixelWalk], squares: int, reuses: bool, strips: int
    ) -> Iterator[tuple[float, Tiling, _Layout]]:
        g, blocks = self.problem.geometry, self.card.multiprocessors
        most_teams = 2 if self.arithmetic.parts > 1 or squares == 4 else 3
        box = SIDE + reuses * (squares - 1) * g.dilation_w
        steps, bands = ceil_div(walks[0].positions, SIDE), ceil_div(g.group_filters, SIDE)
        teams = [(count, 1) for count in range(1, min(most_teams, bands) + 1)]
        teams += [(1, count) for count in range(2, min(most_teams, strips) + 1)]
        for channel_teams, strip_teams in teams:
            tiles = g.groups * ceil_div(bands, channel_teams) * ceil_div(strips, strip_teams)
            shape = squares, channel_teams, strip_teams, reuses, box
            stages = (self.card.shared_bytes - _HEADER_BYTES) // Tiling(*shape, 0, 0).stage_bytes
            if stages < 3:
                continue
            most = min(blocks // tiles, steps)
            for splits in {1, most, most // 2, min(2 * blocks // tiles, steps, 4)} - {0}:
                tiling = Tiling(*shape, min(stages, MAX_STAGES), splits)
                time = costs.correlation_time(self.traits, tiling, tiles, steps, blocks)
                yield time, tiling, _Layout(walks, tiles)

    def config(self, tiling: Tiling, layout: _Layout) -> Correlation:
        g = self.problem.geometry
        by_filter, by_channel, by_row, by_column = self.strides
        plan = CorrelationPlan(
            *self.arithmetic,
            g.groups,
            *layout.walks,
            self.input.channels,
            self.grad.channels,
            KernelAxis(Extent(g.kernel_h, by_row), g.dilation_h),
            KernelAxis(Extent(g.kernel_w, by_column), g.dilation_w),
            by_filter,
            by_channel,
            self.is_packed,
            tiling,
        )
        squares = layout.tiles * tiling.channel_teams * tiling.strip_teams * tiling.squares
        partial_sums = tiling.splits * squares * SIDE * SIDE if tiling.splits > 1 else 0
        return Correlation(plan, self.input.copy, self.grad.copy, partial_sums)
