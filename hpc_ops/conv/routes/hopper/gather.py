"""Plans for the kernel of the forward pass and the input gradient."""

import math
from collections.abc import Iterator
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from hpc_ops.conv.formats import NHWC, dense_strides
from hpc_ops.conv.problem import FORWARD, Call, Problem
from hpc_ops.conv.routes.hopper import costs
from hpc_ops.conv.routes.hopper.operands import (
    LINE_BYTES,
    SIDE,
    SLICE_BYTES,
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
    straddles,
)
from hpc_ops.conv.routes.hopper.tilings import (
    GATHER_HEADER_BYTES,
    MAX_STAGES,
    GatherTiling,
    Reuse,
    box_bytes,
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

_WIDTHS = 256, 192, 128, 64
_TEAM_WARPS = 4
_MAX_RUN_STEPS = 16
_MAX_SPLITS = 16
# About the time of storing a tile, which short sums need to hide.
_LEAD_NANOSECONDS = 800
# Blocks that keep their filters come in multiples of the tiles along the channels.
_MAX_KEPT_TILES = 4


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
    tiling: GatherTiling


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
        launch("conv_gather_sm90", device, source, weight, outputs, self.partials(y), self.plan)

    def partials(self, like: Tensor) -> Tensor | None:
        return like.new_empty(self.partial_sums, dtype=torch.float32) if self.partial_sums else None

    @property
    def shared_bytes(self) -> int:
        return self.plan.tiling.shared_bytes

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


class GatherCut(NamedTuple):
    """A pass in tiles, not yet dealt to blocks."""

    tiling: GatherTiling
    layout: _Layout
    channel_tiles: int
    tiles: int
    cost: costs.Cost


class GatherWay(NamedTuple):
    cut: GatherCut
    tiling: GatherTiling
    load: costs.Load


class Gathers:
    """The ways to run one pass."""

    def __init__(self, card: Card, problem: Problem) -> None:
        g, itemsize = problem.geometry, problem.dtype.itemsize
        self.card, self.problem = card, problem
        self.arithmetic = arithmetic_of(problem)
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
        self.copying = costs.copy_time(self.images.copy, self.filters.copy)

        batch, _, source_height, source_width = source[0]
        positions = self.rows.positions * self.columns.positions
        read_pixels = batch * min(source_height * source_width, positions * g.taps)
        read = read_pixels * line_bytes * g.groups + g.weight_elements * self.arithmetic.itemsize
        out_bytes, has_residual = math.prod(out[0]) * itemsize, problem.residual is not None
        traffic = costs.Traffic(
            read * self.arithmetic.parts + has_residual * out_bytes,
            out_bytes,
            self.images.straddles(self.arithmetic.itemsize),
            straddles(self.out_channels.size * itemsize) or not self.is_packed,
        )
        self.traits = costs.GatherTraits(
            traffic,
            self.images.slow_lines(self.arithmetic.itemsize),
            self.steps,
            self.phases,
            math.prod(max(p.taps for p in r.phases) for r in (self.rows, self.columns)) / g.taps,
            round_up(line_bytes, SLICE_BYTES) / (self.chunks * LINE_BYTES),
            self.arithmetic.terms,
            itemsize == 4,
            not self.is_packed,
            not self.is_packed and by_channel == 1,
            self.filters.layout.dense * self.arithmetic.itemsize % LINE_BYTES > 0,
            problem.activated,
            has_residual,
        )
        self.cuts = [*self._cuts()]
        ways = (way for cut in self.cuts for way in self.ways(cut, card.multiprocessors))
        timed = ((costs.time_alone(way.load, traffic), way) for way in ways)
        self.ranked = sorted(timed, key=itemgetter(0))

    def best(self, count: int) -> list[tuple[float, Gather]]:
        return [(time + self.copying, self.config(way)) for time, way in self.ranked[:count]]

    def _layouts(self) -> Iterator[_Layout]:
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
        reuses_rows = rows.can_reuse and (columns.can_reuse or columns.span == 0)
        padded = rows.with_padding(images.rows.size)
        if reuses_rows and g.taps <= most_taps and (walk := walk_over(images, padded, columns)):
            halo = rows.span * columns.positions + columns.span
            yield _Layout(Reuse.ALL, walk, halo, row_loads * column_loads)

    def _cuts(self) -> Iterator[GatherCut]:
        channels, blocks = self.out_channels.size, self.card.multiprocessors
        widths = _WIDTHS[self.arithmetic.method == Method.PARTS :]
        bands = ceil_div(channels, SIDE) * self.problem.geometry.groups
        for layout in self._layouts():
            # Planning takes time too, so shapes that cannot win are left out.
            squares = bands * ceil_div(layout.walk.positions, SIDE)
            teams = [(2, 1)] * (channels > SIDE) + [(1, 1)] * (
                squares < 8 * blocks or self.arithmetic.parts > 1
            )
            teams += [(1, 2)] * (
                layout.reuse > 0 or channels % (2 * SIDE) > 0 or squares < 2 * blocks
            )
            for channel_teams, pixel_teams in teams:
                for pixels in widths:
                    area = channel_teams * pixel_teams * pixels // SIDE
                    is_wanted = area <= 2 or 8 * squares * self.phases > area * blocks
                    if is_wanted and (cut := self._cut(layout, pixels, channel_teams, pixel_teams)):
                        yield cut

    def _cut(
        self, layout: _Layout, pixels: int, channel_teams: int, pixel_teams: int
    ) -> GatherCut | None:
        steps, loads = self.steps, layout.loads * self.chunks
        box = pixels * pixel_teams + layout.halo
        channel_tiles = ceil_div(self.out_channels.size, channel_teams * SIDE)
        channel_tiles *= self.problem.geometry.groups
        tiles = channel_tiles * ceil_div(layout.walk.positions, pixels * pixel_teams)
        room = self.card.shared_bytes - GATHER_HEADER_BYTES
        pixel_bytes, filter_bytes = box_bytes(box), channel_teams * SQUARE_BYTES
        spare = (room - steps * filter_bytes) // pixel_bytes
        keeps = steps <= MAX_STAGES and spare >= 2 and channel_tiles <= _MAX_KEPT_TILES
        keeps = keeps and self.phases == self.arithmetic.parts == 1
        if keeps:
            pixel_stages, filter_stages = min(spare, MAX_STAGES), steps
        else:
            # Both rings should look equally many steps ahead.
            served = ceil_div(steps, loads)
            even = (room + (served - 1) * filter_bytes) // (pixel_bytes + served * filter_bytes)
            pixel_stages = min(max(even, 2), MAX_STAGES)
            filter_stages = min((room - pixel_stages * pixel_bytes) // filter_bytes, MAX_STAGES)
        if box > MAX_BOX_PIXELS or (filter_stages < 3 and not keeps):
            return None
        shape = pixels, channel_teams, pixel_teams, layout.reuse, box
        tiling = GatherTiling(*shape, pixel_stages, filter_stages, keeps, 0, False, 1)
        cost = costs.gather_tile(self.traits, tiling, loads)
        return GatherCut(tiling, layout, channel_tiles, tiles, cost)

    def ways(self, cut: GatherCut, blocks: int) -> Iterator[GatherWay]:
        """To deal the tiles to at most so many blocks."""
        tiling, layout, channel_tiles, tiles, cost = cut
        slots, spreads = tiles * self.phases, self.phases > 1
        whole = blocks - blocks % channel_tiles if tiling.keeps_filters else blocks
        deals = [(min(tiles, whole), False, 1)] if whole else []
        if spreads and tiles < blocks:
            deals.append((min(slots, blocks), True, 1))
        most = min(blocks // slots, layout.loads * self.chunks // self.phases, _MAX_SPLITS)
        if most > 1:
            deals += [(slots * n, spreads, n) for n in {most, most // 2} if n > 1]
        for deal in deals:
            dealt = GatherTiling(*tiling[:8], *deal)
            yield GatherWay(cut, dealt, costs.gather_load(self.traits, dealt, cost, tiles))

    def config(self, way: GatherWay) -> Gather:
        tiling = way.tiling
        if tiling.keeps_filters and tiling.reuse and way.cut.tiles > 2 * tiling.blocks:
            tiling = tiling._replace(lead_nanoseconds=_LEAD_NANOSECONDS)
        plan = GatherPlan(
            self.arithmetic.method,
            way.cut.layout.walk,
            self.images.channels,
            self.filters.layout,
            self.filters.k_major,
            *self.axes,
            self.out_channels,
            self.image_stride,
            tiling,
        )
        # `SplitSums` has a slab and a flag for each of two teams' warps.
        slabs = (tiling.blocks - tiling.blocks // tiling.splits) * 2 * _TEAM_WARPS
        partial_sums = slabs * (16 * tiling.pixels + 2)
        return Gather(plan, self.is_packed, self.images.copy, self.filters.copy, partial_sums)


def _tap_axis(reach: Reach, out: Extent, tap_stride: int) -> TapAxis:
    phases = [Phase(taps, tap * tap_stride, offset) for taps, tap, offset in reach.phases]
    return TapAxis(out, reach.tap_step * tap_stride, reach.offset_step, phases)
