"""Plans for the kernel of the forward pass and the input gradient."""

from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from hpc_ops.conv.formats import NHWC, dense_strides
from hpc_ops.conv.problem import FORWARD, Call, Problem
from hpc_ops.conv.routes.hopper import costs
from hpc_ops.conv.routes.hopper.operands import (
    LINE_BYTES,
    MAX_STAGES,
    SIDE,
    SQUARE_BYTES,
    Channels,
    Extent,
    FilterLayout,
    Method,
    Rearrangement,
    arithmetic_of,
    filters_of,
    format_of,
    images_of,
    rearranged,
)
from hpc_ops.conv.routes.hopper.walks import (
    MAX_BOX_PIXELS,
    MAX_STRIDE,
    Phase,
    PixelWalk,
    Reach,
    backward_reach,
    forward_reach,
    walk_over,
)
from hpc_ops.runtime.activations import ACTIVATIONS
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import PACK_BYTES, ceil_div, round_up
from hpc_ops.runtime.library import launch

_HEADER_BYTES = 21 * 1024
_WIDTHS = 256, 192, 128, 64
_TEAM_WARPS = 4
_MAX_RUN_STEPS = 16


class Reuse(IntEnum):
    NONE = 0
    ROW = 1
    ALL = 2


class Tiling(NamedTuple):
    """Fills a `GatherTiling`."""

    pixels: int
    channel_teams: int
    pixel_teams: int
    reuse: Reuse
    box_pixels: int
    pixel_stages: int
    filter_stages: int
    keeps_filters: bool
    cluster_size: int
    clusters: int
    spreads_phases: bool
    splits: int
    lead_nanoseconds: int

    @property
    def shared_bytes(self) -> int:
        filters = self.filter_stages * self.channel_teams * SQUARE_BYTES
        return _HEADER_BYTES + self.pixel_stages * _tile_bytes(self.box_pixels) + filters

    def __str__(self) -> str:
        name = f"{self.channel_teams * SIDE}x{self.pixel_teams}x{self.pixels}"
        name += ("", "/row", "/halo")[self.reuse] + "/pair" * (self.cluster_size > 1)
        return name + "/phases" * self.spreads_phases + f"/split{self.splits}" * (self.splits > 1)


def _tile_bytes(pixels: int) -> int:
    return round_up(pixels, 8) * LINE_BYTES


class TapAxis(NamedTuple):
    out: Extent
    tap_step: int
    offset_step: int
    phases: list[Phase]


class GatherPlan(NamedTuple):
    method: Method
    walk: PixelWalk
    channels: Channels
    filters: FilterLayout
    filters_k_major: bool
    rows: TapAxis
    columns: TapAxis
    out_channels: Extent
    out_image_stride: int
    tiling: Tiling


class Gather(NamedTuple):
    plan: GatherPlan
    is_packed: bool
    pixel_copy: Rearrangement | None
    filter_copy: Rearrangement | None
    partial_sums: int

    def run(self, device: int, call: Call) -> None:
        x, weight, y, bias, residual, kept, activation, x_grad, _ = call
        assert weight is not None
        source, out = (y, x_grad) if x is None else (x, y)
        source, weight = rearranged(device, source, self.pixel_copy, weight, self.filter_copy)
        outputs = out, kept, bias, residual, ACTIVATIONS[activation].code, self.is_packed
        self.multiply(device, source, weight, outputs)

    def multiply(self, device: int, pixels: Tensor, filters: Tensor, outputs: object) -> None:
        count = self.partial_sums
        partials = pixels.new_empty(count, dtype=torch.float32) if count else None
        launch("conv_gather_sm90", device, pixels, filters, outputs, partials, self.plan)

    @property
    def workspace_bytes(self) -> int:
        copies = self.pixel_copy, self.filter_copy
        return 4 * self.partial_sums + sum(copy.target_bytes for copy in copies if copy)

    def __str__(self) -> str:
        return str(self.plan.tiling)


class _Layout(NamedTuple):
    """A walk, and what its loads of pixels must hold and serve."""

    reuse: Reuse
    walk: PixelWalk
    halo: int
    # Of a tile's phases in all, for each line of channels.
    loads: int


class Gathers:
    """The ways to run one pass."""

    def __init__(self, card: Card, problem: Problem) -> None:
        g, itemsize = problem.geometry, problem.dtype.itemsize
        self.card, self.problem = card, problem
        self.arithmetic = arithmetic_of(problem, sums_pixels=False)
        if problem.kind == FORWARD:
            source, out = (g.x_shape, format_of(problem.x)), (g.y_shape, format_of(problem.y))
            reach = forward_reach
        else:
            source, out = (g.y_shape, format_of(problem.y)), (g.x_shape, format_of(problem.x_grad))
            reach = backward_reach
        _, channels, height, width = out[0]
        self.images = images_of(*source, g.groups, itemsize, self.arithmetic)
        self.filters = filters_of(problem, self.arithmetic, transposed=problem.kind != FORWARD)
        self.rows = reach(height, g.kernel_h, g.stride_h, g.pad_h, g.dilation_h)
        self.columns = reach(width, g.kernel_w, g.stride_w, g.pad_w, g.dilation_w)
        self.image_stride, by_channel, by_row, by_column = dense_strides(*out)
        self.out_channels = Extent(channels // g.groups, by_channel)
        self.is_packed = out[1] == NHWC and self.out_channels.size * itemsize % PACK_BYTES == 0
        self.axes = (
            _tap_axis(self.rows, Extent(height, by_row), g.kernel_w),
            _tap_axis(self.columns, Extent(width, by_column), 1),
        )
        self.phases = len(self.rows.phases) * len(self.columns.phases)
        line_bytes = self.images.channels.per_group * self.arithmetic.itemsize
        self.chunks = ceil_div(line_bytes, LINE_BYTES)
        self.steps = self.chunks * g.taps
        self.traits = costs.GatherTraits.of(problem, self.arithmetic, self.phases, self.is_packed)

    def layouts(self) -> Iterator[_Layout]:
        rows, columns, images = self.rows, self.columns, self.images
        if max(len(rows.phases), len(columns.phases)) > MAX_STRIDE:
            return
        g = self.problem.geometry
        if walk := walk_over(images, rows, columns):
            yield _Layout(Reuse.NONE, walk, 0, g.taps)
        # Parts are added to the total only between loads, and must not wait too long for that.
        most_taps = _MAX_RUN_STEPS if self.arithmetic.parts > 1 else g.taps
        row_loads, column_loads = (
            sum(phase.taps > 0 for phase in reach.phases) for reach in (rows, columns)
        )
        if columns.can_reuse and g.kernel_w <= most_taps:
            columns = columns.with_padding(images.columns.size)
            if walk := walk_over(images, rows, columns):
                yield _Layout(Reuse.ROW, walk, columns.span, g.kernel_h * column_loads)
        if rows.can_reuse and (columns.can_reuse or columns.span == 0) and g.taps <= most_taps:
            if walk := walk_over(images, rows.with_padding(images.rows.size), columns):
                halo = rows.span * columns.positions + columns.span
                yield _Layout(Reuse.ALL, walk, halo, row_loads * column_loads)

    def timed(self) -> Iterator[tuple[float, Tiling, _Layout]]:
        widths = _WIDTHS[self.arithmetic.method == Method.PARTS :]
        teams = [(1, 2), (1, 1)] + [(2, 1)] * (self.out_channels.size > SIDE)
        for layout in self.layouts():
            for pixels in widths:
                for channel_teams, pixel_teams in teams:
                    for tiling, tiles in self._tilings(layout, pixels, channel_teams, pixel_teams):
                        loads = layout.loads * self.chunks
                        time = costs.gather_time(self.traits, tiling, tiles, self.steps, loads)
                        yield time, tiling, layout

    def _tilings(
        self, layout: _Layout, pixels: int, channel_teams: int, pixel_teams: int
    ) -> Iterator[tuple[Tiling, int]]:
        """Each with its count of tiles, a cluster's counted as one."""
        blocks, loads = self.card.multiprocessors, layout.loads * self.chunks
        box = pixels * pixel_teams + layout.halo
        channel_tiles = ceil_div(self.out_channels.size, channel_teams * SIDE)
        channel_tiles *= self.problem.geometry.groups
        pixel_tiles = ceil_div(layout.walk.positions, pixels * pixel_teams)
        tiles = channel_tiles * pixel_tiles
        room, filter_bytes = self.card.shared_bytes - _HEADER_BYTES, channel_teams * SQUARE_BYTES
        pixel_bytes, served = _tile_bytes(box), ceil_div(self.steps, loads)
        # Both rings should look equally many steps ahead.
        pixel_stages = (room + (served - 1) * filter_bytes) // (pixel_bytes + served * filter_bytes)
        pixel_stages = min(max(pixel_stages, 2), MAX_STAGES)
        filter_stages = min((room - pixel_stages * pixel_bytes) // filter_bytes, MAX_STAGES)
        if box > MAX_BOX_PIXELS or filter_stages < 3:
            return
        shape = pixels, channel_teams, pixel_teams, layout.reuse, box
        stages = pixel_stages, filter_stages, False
        lead = costs.lead_nanoseconds(pixels) if tiles > blocks else 0
        spare = min((room - self.steps * filter_bytes) // pixel_bytes, MAX_STAGES)
        is_short = self.steps <= MAX_STAGES and self.phases == self.arithmetic.parts == 1
        if is_short and spare >= 2 and tiles > blocks and blocks % channel_tiles == 0:
            yield Tiling(*shape, spare, self.steps, True, 1, blocks, False, 1, lead), tiles
            return
        yield Tiling(*shape, *stages, 1, min(tiles, blocks), False, 1, lead), tiles
        if 2 * tiles > blocks and pixel_tiles > 1 and 2 in self.card.cluster_sizes:
            pairs = channel_tiles * ceil_div(pixel_tiles, 2)
            clusters = min(pairs, self.card.clusters(2))
            yield Tiling(*shape, *stages, 2, clusters, False, 1, lead), pairs
        slots, spreads = tiles * self.phases, self.phases > 1
        if spreads and tiles < blocks:
            yield Tiling(*shape, *stages, 1, min(slots, blocks), True, 1, 0), tiles
        most = min(blocks // slots, loads // self.phases, 16)
        for splits in {most, most // 2, most // 4} - {0, 1}:
            yield Tiling(*shape, *stages, 1, slots * splits, spreads, splits, 0), tiles

    def config(self, tiling: Tiling, layout: _Layout) -> Gather:
        plan = GatherPlan(
            self.arithmetic.method,
            layout.walk,
            self.images.channels,
            self.filters.layout,
            self.filters.k_major,
            *self.axes,
            self.out_channels,
            self.image_stride,
            tiling,
        )
        # `SplitSums` has a slab and a flag for each of two teams' warps.
        slabs = (tiling.clusters - tiling.clusters // tiling.splits) * 2 * _TEAM_WARPS
        partial_sums = slabs * (16 * tiling.pixels + 2)
        return Gather(plan, self.is_packed, self.images.copy, self.filters.copy, partial_sums)


def _tap_axis(reach: Reach, out: Extent, tap_stride: int) -> TapAxis:
    phases = [Phase(taps, tap * tap_stride, offset) for taps, tap, offset in reach.phases]
    return TapAxis(out, reach.tap_step * tap_stride, reach.offset_step, phases)
