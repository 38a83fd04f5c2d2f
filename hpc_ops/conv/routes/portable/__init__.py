"""`implicit`: implicit GEMM on mma.sync, for every geometry and every card."""

import math
from collections.abc import Iterable
from operator import itemgetter
from typing import Any, NamedTuple

from hpc_ops.conv import staging
from hpc_ops.conv.formats import NCHW, NHWC
from hpc_ops.conv.problem import FORWARD, GRADIENTS, WEIGHT_GRADIENT, Call, Offer, Problem
from hpc_ops.conv.repacking import PartialSum, Repack, axis, partial_sum
from hpc_ops.conv.routes.portable import factors
from hpc_ops.conv.routes.portable.tiles import Grid, cluster_sizes, tiles_for
from hpc_ops.runtime.activations import ACTIVATIONS
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import DTYPE_CODES, PACK_BYTES, ceil_div
from hpc_ops.runtime.library import launch

MOST_OFFERS = 5
_SECTOR_BYTES = 32
_MOST_PARTIAL_SUMS = 2**25
# Of padded channels in a pixel or a filter, whose bytes the kernels count in 32 bits.
_LONGEST_LINE = 2**29


class ImageLaunch(NamedTuple):
    name: str
    padding: Repack | None
    filters: Repack | None
    # Fills an `ImagePlan` of csrc/conv/implicit/implicit.h.
    plan: tuple[Any, ...]

    def run(self, device: int, call: Call) -> None:
        x, weight, y, bias, residual, kept, activation, x_grad, _ = call
        source, out = (y, x_grad) if x is None else (x, y)
        assert weight is not None
        launch(
            "conv_portable_image",
            device,
            self.padding(device, source) if self.padding else source,
            self.filters(device, weight) if self.filters else weight,
            out,
            (bias, residual, kept, ACTIVATIONS[activation].code),
            self.plan,
        )

    def __str__(self) -> str:
        return self.name


class WeightLaunch(NamedTuple):
    name: str
    x_padding: Repack | None
    y_padding: Repack | None
    partials: PartialSum | None
    # Fills a `WeightPlan` of csrc/conv/implicit/implicit.h.
    plan: tuple[Any, ...]

    def run(self, device: int, call: Call) -> None:
        x, y = call.x, call.y
        assert x is not None
        launch(
            "conv_portable_weight",
            device,
            self.x_padding(device, x) if self.x_padding else x,
            self.y_padding(device, y) if self.y_padding else y,
            call.weight_grad,
            self.partials.empty(y) if self.partials else None,
            self.plan,
        )

    def __str__(self) -> str:
        return self.name


def offers(card: Card, problem: Problem) -> Iterable[Offer]:
    if problem.kind == GRADIENTS:
        return ()
    return (_weight_offers if problem.kind == WEIGHT_GRADIENT else _image_offers)(card, problem)


def _image_offers(card: Card, problem: Problem) -> Iterable[Offer]:
    g, itemsize, is_forward = problem.geometry, problem.dtype.itemsize, problem.kind == FORWARD
    if is_forward:
        source, formats = factors.image(problem, g.x_shape, problem.x), problem.y
        pixels, phases, taps, channels = g.out_pixels, 1, g.taps, g.group_filters
        written = g.y_elements * (1 + (problem.residual is not None))
    else:
        source, formats = factors.image(problem, g.y_shape, problem.y), problem.x_grad or 0
        pixels = g.batch * ceil_div(g.height, g.stride_h) * ceil_div(g.width, g.stride_w)
        phases = min(g.stride_h, g.height) * min(g.stride_w, g.width)
        taps = _phase_taps(g.kernel_h, g.stride_h, g.dilation_h)
        taps *= _phase_taps(g.kernel_w, g.stride_w, g.dilation_w)
        # In a plane, a phase's pixels lie apart, and each store fills only part of its sectors.
        spread = 1 if formats & NHWC else min(g.stride_w**2, _SECTOR_BYTES // itemsize)
        channels, written = g.group_channels, g.x_elements * spread
    padded = source.group_channels
    if not source.fits or padded * max(g.taps, g.groups) >= _LONGEST_LINE:
        return
    repacked = factors.filters(problem, padded)
    is_aligned = g.group_channels * itemsize % PACK_BYTES == 0
    may_read_across = not is_forward and is_aligned and problem.weight in (NHWC, NHWC | NCHW)
    moved = (source.elements + written + g.weight_elements) * itemsize

    timed = []
    for place, tile in enumerate(tiles_for(problem)):
        tiles = ceil_div(pixels, tile.rows) * phases * g.groups * ceil_div(channels, tile.columns)
        steps = ceil_div(taps * padded, tile.depth)
        in_place = may_read_across and not tile.is_large and tile.rows == tile.columns
        copying = _copies(source.padding, None if in_place else repacked)[0]
        for cluster in cluster_sizes(card, tile) if tiles < 2**31 else ():
            if cluster == 1 or (cluster <= steps and tiles * cluster <= 3 * card.multiprocessors):
                grid = Grid(place, tile, tiles, cluster, ceil_div(steps, cluster))
                # Phases differ in their taps, and the busy ones do not spread evenly over the card.
                fill = min(1, 0.5 + 0.5 * g.taps / (taps * phases))
                time = grid.time(card, problem, moved, fill)
                timed.append((time + copying, grid, in_place))

    out = NHWC if formats & NHWC else NCHW
    x, y = (source.format, out) if is_forward else (out, source.format)
    for time, grid, in_place in sorted(timed, key=itemgetter(0))[:MOST_OFFERS]:
        plan = g, _choice(problem, grid), not is_forward, padded, out == NCHW, in_place
        filters = None if in_place else repacked
        copied = _copies(source.padding, filters)[1]
        config = ImageLaunch(str(grid), source.padding, filters, plan)
        sizes: Any = {"workspace_bytes": copied, "shared_bytes": grid.shared_bytes(itemsize)}
        yield staging.offer(problem, "implicit", config, time, x=x, y=y, **sizes)


def _phase_taps(kernel: int, stride: int, dilation: int) -> int:
    return ceil_div(kernel, stride // math.gcd(stride, dilation))


def _weight_offers(card: Card, problem: Problem) -> Iterable[Offer]:
    g, itemsize = problem.geometry, problem.dtype.itemsize
    x, y = (
        factors.image(problem, g.x_shape, problem.x),
        factors.image(problem, g.y_shape, problem.y),
    )
    columns, widest = g.taps * x.group_channels, max(x.group_channels, y.group_channels)
    if (
        not (x.fits and y.fits)
        or g.filters * columns >= 2**31
        or widest * g.groups >= _LONGEST_LINE
    ):
        return
    k, c, r, s = problem.weight_grad_strides
    taps = axis(g.kernel_h, r), axis(g.kernel_w, s)
    axes = axis(g.filters, k), *taps, axis(g.group_channels, c, x.group_channels)
    is_in_order = x.padding is None and (problem.weight_grad or 0) & NHWC
    whole = partial_sum(axes, 1, problem.dtype)
    most_parts = max(1, _MOST_PARTIAL_SUMS // whole.elements)
    moved = (x.elements + y.elements + g.weight_elements) * itemsize

    timed = []
    for place, tile in enumerate(tiles_for(problem)):
        tiles = g.groups * ceil_div(g.group_filters, tile.rows) * ceil_div(columns, tile.columns)
        steps = ceil_div(g.out_pixels, tile.depth)
        cuts = {(1, 1)}
        for fills in (1, 2, 4):
            ranges = max(1, min(steps, fills * card.multiprocessors // tiles))
            cluster = min(cluster_sizes(card, tile)[-1], 1 << (ranges.bit_length() - 1))
            cuts |= {(cluster, 1), (1, min(ranges, most_parts))}
        for cluster, parts in sorted(cuts):
            share = ceil_div(steps, cluster * parts)
            parts = ceil_div(steps, cluster * share)
            grid = Grid(place, tile, tiles * parts, cluster, share)
            total = whole._replace(parts=parts)
            partials = total if parts > 1 or not is_in_order else None
            time = grid.time(card, problem, moved) + (total.microseconds if partials else 0)
            timed.append((time, grid, total, partials))

    copying, copied = _copies(x.padding, y.padding)
    for time, grid, total, partials in sorted(set(timed), key=itemgetter(0, 1))[:MOST_OFFERS]:
        plan = g, _choice(problem, grid), x.group_channels, y.group_channels, grid.steps, total
        name = str(grid) + f"/split{total.parts}" * (total.parts > 1)
        yield staging.offer(
            problem,
            "implicit",
            WeightLaunch(name, x.padding, y.padding, partials, plan),
            time + copying,
            x=x.format,
            y=y.format,
            workspace_bytes=copied + (total.workspace_bytes if partials else 0),
            shared_bytes=grid.shared_bytes(itemsize),
        )


def _choice(problem: Problem, grid: Grid) -> tuple[int, ...]:
    return DTYPE_CODES[problem.dtype], problem.tf32, grid.place, grid.cluster


def _copies(*repacks: Repack | None) -> tuple[float, int]:
    """Their microseconds, and their bytes."""
    made = [each for each in repacks if each]
    return sum(each.microseconds for each in made), sum(e.elements * e.itemsize for e in made)
