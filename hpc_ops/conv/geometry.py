"""The sizes of a convolution, and torch's rules for them."""

from collections.abc import Sequence
from typing import NamedTuple

from hpc_ops.runtime.errors import bad_argument

Shape = tuple[int, int, int, int]


class Geometry(NamedTuple):
    """Fills a `Geometry` of csrc/conv/geometry.h.

    y[n, k, p, q] sums weight[k, c, r, s] * x[n, first channel of k's group + c, h, w], where
    h = p * stride_h + r * dilation_h - pad_h, and w likewise. Outside the image x is zero. The
    padding after the image is whatever the output's size implies, and may differ from that before.
    In one dimension, the heights are 1.
    """

    batch: int
    channels: int
    height: int
    width: int
    filters: int
    out_height: int
    out_width: int
    kernel_h: int
    kernel_w: int
    stride_h: int
    stride_w: int
    pad_h: int
    pad_w: int
    dilation_h: int
    dilation_w: int
    groups: int

    @property
    def group_channels(self) -> int:
        return self.channels // self.groups

    @property
    def group_filters(self) -> int:
        return self.filters // self.groups

    @property
    def taps(self) -> int:
        return self.kernel_h * self.kernel_w

    @property
    def pixels(self) -> int:
        return self.batch * self.height * self.width

    @property
    def out_pixels(self) -> int:
        return self.batch * self.out_height * self.out_width

    @property
    def x_shape(self) -> Shape:
        return self.batch, self.channels, self.height, self.width

    @property
    def y_shape(self) -> Shape:
        return self.batch, self.filters, self.out_height, self.out_width

    @property
    def weight_shape(self) -> Shape:
        return self.filters, self.group_channels, self.kernel_h, self.kernel_w

    @property
    def x_elements(self) -> int:
        return self.pixels * self.channels

    @property
    def y_elements(self) -> int:
        return self.out_pixels * self.filters

    @property
    def weight_elements(self) -> int:
        return self.filters * self.group_channels * self.taps

    @property
    def products(self) -> int:
        """The multiply-adds of one pass."""
        return self.out_pixels * self.weight_elements

    @property
    def has_32_bit_offsets(self) -> bool:
        return max(self.x_elements, self.y_elements) < 2**31

    @property
    def is_pointwise(self) -> bool:
        """Whether each output pixel depends on the input pixel in its place, and on no other."""
        same_size = (self.height, self.width) == (self.out_height, self.out_width)
        moves = self.pad_h or self.pad_w or self.stride_h * self.stride_w > 1
        return self.taps == 1 and same_size and not moves

    @property
    def padding(self) -> Shape:
        """Top, left, bottom and right: the last two as the first, where that gives this output."""
        g = self
        bottom = _after(g.height, g.out_height, g.kernel_h, g.stride_h, g.pad_h, g.dilation_h)
        right = _after(g.width, g.out_width, g.kernel_w, g.stride_w, g.pad_w, g.dilation_w)
        return g.pad_h, g.pad_w, bottom, right


def _after(size: int, out_size: int, kernel: int, stride: int, before: int, dilation: int) -> int:
    least = (out_size - 1) * stride + (kernel - 1) * dilation + 1 - size - before
    return before if least <= before < least + stride else max(least, 0)


def checked_geometry(
    op: str,
    x_shape: Sequence[int],
    weight_shape: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Geometry:
    """`padding` is top, left, bottom and right. Sizes may be symbolic."""
    for argument, values, count in (
        ("input", x_shape, 4),
        ("weight", weight_shape, 4),
        ("stride", stride, 2),
        ("padding", padding, 4),
        ("dilation", dilation, 2),
    ):
        if len(values) != count:
            raise bad_argument(op, argument, f"have {count} sizes", list(values))
    batch, channels, height, width = x_shape
    filters, group_channels, kernel_h, kernel_w = weight_shape
    # conv1d's messages leave out the height that it added.
    shown = slice(1, None, 2) if op == "conv1d" else slice(None)
    for argument, values, least in (
        ("stride", stride, 1),
        ("padding", padding, 0),
        ("dilation", dilation, 1),
    ):
        if any(value < least for value in values):
            expected = "be positive" if least else "be zero or more"
            raise bad_argument(op, argument, expected, list(values[:2][shown]))
    if groups < 1:
        raise bad_argument(op, "groups", "be positive", groups)
    if filters < groups or filters % groups:
        expected = f"have filters for each of {groups} groups alike"
        raise bad_argument(op, "weight", expected, f"{filters} filters")
    if channels != group_channels * groups:
        expected = (
            f"have {group_channels * groups} channels ({groups} x `weight`'s {group_channels})"
        )
        raise bad_argument(op, "input", expected, channels)
    if kernel_h < 1 or kernel_w < 1:
        raise bad_argument(op, "weight", "have a tap", f"kernel {[kernel_h, kernel_w][shown]}")
    padded = [height + padding[0] + padding[2], width + padding[1] + padding[3]]
    spans = [(kernel_h - 1) * dilation[0] + 1, (kernel_w - 1) * dilation[1] + 1]
    if padded[0] < spans[0] or padded[1] < spans[1]:
        expected = f"be, with its padding, no smaller than the kernel's span of {spans[shown]}"
        raise bad_argument(op, "input", expected, padded[shown])
    out_height, out_width = ((padded[i] - spans[i]) // stride[i] + 1 for i in range(2))
    sizes = batch, channels, height, width, filters, out_height, out_width, kernel_h, kernel_w
    moves = stride[0], stride[1], padding[0], padding[1], dilation[0], dilation[1]
    return Geometry(*sizes, *moves, groups)


def is_empty(op: str, g: Geometry) -> bool:
    if not (g.channels and g.height and g.width):
        raise bad_argument(op, "input", "be empty in its batch at most", f"shape {list(g.x_shape)}")
    return g.batch == 0
