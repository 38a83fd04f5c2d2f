"""Which pixels each tap reads, along one axis, and the copy engine's walk over them."""

from math import gcd
from typing import NamedTuple

from hpc_ops.conv.routes.hopper.operands import Extent, Images
from hpc_ops.runtime.layout import ceil_div

# The limits of the copy engine's im2col mode.
MAX_STRIDE = 8
MAX_BOX_PIXELS = 1024
_IMAGE_REACH, _LINE_REACH = 2**7, 2**15
_MAX_POSITIONS = 2**30


class Phase(NamedTuple):
    taps: int
    first_tap: int
    first_offset: int


class Reach(NamedTuple):
    """Position i reads the pixel at first + i * step + offset, for offsets from 0 to `span`."""

    first: int
    step: int
    positions: int
    span: int
    tap_step: int
    offset_step: int
    phases: tuple[Phase, ...]

    @property
    def can_reuse(self) -> bool:
        return self.step == 1 and any(phase.taps > 1 for phase in self.phases)

    def with_padding(self, size: int) -> "Reach":
        """With more positions, so that an offset may be added to the position instead.

        One that runs over lands in the padding before the next row, which saves positions.
        """
        shared = max(size - self.first, self.positions + self.span + self.first, self.positions)
        return self._replace(positions=min(shared, self.positions + self.span))


def forward_reach(outputs: int, /, kernel: int, stride: int, pad: int, dilation: int) -> Reach:
    step = stride if outputs > 1 else 1
    return Reach(-pad, step, outputs, (kernel - 1) * dilation, 1, dilation, (Phase(kernel, 0, 0),))


def backward_reach(inputs: int, /, kernel: int, stride: int, pad: int, dilation: int) -> Reach:
    """Over the incoming gradient. Input `stride * i + phase` is reached by every n-th tap only."""
    common = gcd(stride, dilation)
    tap_step, offset_step = stride // common, dilation // common
    phases = [Phase(0, 0, 0)] * stride
    for tap in range(max(kernel - tap_step, 0), kernel):
        phase = (tap * dilation - pad) % stride
        phases[phase] = Phase(tap // tap_step + 1, tap, (phase + pad - tap * dilation) // stride)
    first = min(offset for taps, _, offset in phases if taps)
    last = max(offset + (taps - 1) * offset_step for taps, _, offset in phases if taps)
    moved = tuple(Phase(taps, tap, offset - first if taps else 0) for taps, tap, offset in phases)
    return Reach(first, 1, ceil_div(inputs, stride), last - first, -tap_step, offset_step, moved)


class WalkedAxis(NamedTuple):
    extent: Extent
    first: int
    step: int
    positions: int


class PixelWalk(NamedTuple):
    channels: int
    images: Extent
    rows: WalkedAxis
    columns: WalkedAxis
    is_line: bool
    streams: bool = False

    @property
    def positions(self) -> int:
        return self.images.size * self.rows.positions * self.columns.positions


def walk_over(images: Images, rows: Reach, columns: Reach) -> PixelWalk | None:
    """None if the copy engine cannot do it."""
    is_line = images.rows.size == rows.positions == 1 and rows.first == rows.span == 0
    limit = _LINE_REACH if is_line else _IMAGE_REACH
    axes = []
    for extent, (first, step, positions, span, *_) in (
        (images.rows, rows),
        (images.columns, columns),
    ):
        beyond = first + (positions - 1) * step + 1 - extent.size
        if max(abs(first), abs(beyond), span // 2) >= limit or step > MAX_STRIDE:
            return None
        axes.append(WalkedAxis(extent, first, step, positions))
    walk = PixelWalk(images.columns.stride, images.images, axes[0], axes[1], is_line)
    return walk if walk.positions < _MAX_POSITIONS else None
