"""The factors as the kernels read them: channels-last, each group's channels in whole packs."""

import math
from typing import NamedTuple

from hpc_ops.conv.formats import NCHW, NHWC, dense_strides
from hpc_ops.conv.geometry import Shape
from hpc_ops.conv.problem import FORWARD, Problem
from hpc_ops.conv.repacking import Repack, axis, repack
from hpc_ops.runtime.layout import PACK_BYTES, round_up


class Image(NamedTuple):
    # To ask of the staging, after which `padding` may have to copy it.
    format: int
    padding: Repack | None
    group_channels: int
    elements: int

    @property
    def fits(self) -> bool:
        """Whether a padded copy, and the stride between its pixels, are in the kernels' reach."""
        return self.padding is None or (self.elements < 2**33 and self.group_channels < 2**28)


def image(problem: Problem, shape: Shape, formats: int | None) -> Image:
    batch, channels, height, width = shape
    groups, itemsize = problem.geometry.groups, problem.dtype.itemsize
    each = channels // groups
    padded = round_up(each, PACK_BYTES // itemsize)
    if padded == each:
        return Image(NHWC, None, each, math.prod(shape))
    format = NCHW if formats == NCHW else NHWC
    n, c, _, w = dense_strides(shape, format)
    axes = axis(batch, n), axis(height * width, w), axis(groups, each * c), axis(each, c, padded)
    padding = repack(axes, itemsize)
    return Image(format, padding, padded, padding.elements)


def filters(problem: Problem, padded: int) -> Repack | None:
    """The copy, if one is needed, that puts the output's channels first and the source's last."""
    g, (k, c, r, s) = problem.geometry, problem.weight_strides
    taps = axis(g.kernel_h, r), axis(g.kernel_w, s)
    if problem.kind != FORWARD:
        outer = axis(g.groups, g.group_filters * k), axis(g.group_channels, c)
        return repack((*outer, *taps, axis(g.group_filters, k, padded)), problem.dtype.itemsize)
    if padded == g.group_channels and (problem.weight or 0) & NHWC:
        return None
    axes = axis(g.filters, k), *taps, axis(g.group_channels, c, padded)
    return repack(axes, problem.dtype.itemsize)
