"""Every way to cut a view into blocks."""

from collections.abc import Iterator
from math import gcd, lcm
from typing import NamedTuple

from hpc_ops.channel_norm.view import View
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import PACK_BYTES, ceil_div, next_power_of_two, round_up

_WARP = 32
_BLOCK_THREADS = (256, 512, 128)
# What the driver keeps of a multiprocessor's shared memory for each block.
_RESERVED_BYTES = 1024
# A thread adds its packs one after another, so this bounds the rounding error of its sums.
_MAX_STEPS = 256
# Wider channels go by runs, whose tilings hold for any narrower width too.
MAX_COLUMN_WIDTH = 256


class Pass(NamedTuple):
    """What the planner must know of a kernel in csrc/channel_norm/."""

    operands: int  # Tensors of the input's size that it reads, besides a residual.
    ahead: int  # Packs of each that a thread has in flight.
    sum_bytes: int
    masked_threads: int  # Threads that fit a multiprocessor, if they go by columns or ragged runs.


FORWARD = Pass(operands=1, ahead=8, sum_bytes=12, masked_threads=1024)
BACKWARD = Pass(operands=2, ahead=4, sum_bytes=8, masked_threads=512)


class Tiling(NamedTuple):
    """A tile is some adjacent channels of one sample. Its blocks have `lanes * depth` threads."""

    fused: bool  # Whether a tile has whole groups, and its blocks are a cluster.
    by_columns: bool  # Whether a lane is a pack of a run's columns. If not, it is a channel.
    channels: int
    lanes: int
    depth: int  # A block's threads on each lane.
    fold: int = 1  # Adjacent runs that the lanes cover at once, if only so many make whole packs.
    parts: int = 1  # A tile's blocks.
    ring: int = 0  # Packs of each operand that a thread keeps in shared memory.

    @property
    def threads(self) -> int:
        return round_up(self.lanes * self.depth, _WARP)

    def __str__(self) -> str:
        walk = "folded" if self.fold > 1 else "columns" if self.by_columns else "runs"
        return f"{walk},{self.channels}c{self.depth}d{self.parts}p{self.ring}r"


class Problem(NamedTuple):
    view: View
    itemsize: int
    kernel: Pass
    has_residual: bool
    frozen: bool

    @property
    def pack(self) -> int:
        return PACK_BYTES // self.itemsize

    @property
    def operands(self) -> int:
        return self.kernel.operands + self.has_residual

    def lane_packs(self, by_columns: bool) -> int:
        """The packs that a lane has, in all of a tile's blocks."""
        runs, width = self.view.runs, self.view.width
        return runs if by_columns else runs * _packs_touched(width, width, self.pack)

    def steps(self, tiling: Tiling) -> int:
        return ceil_div(
            self.lane_packs(tiling.by_columns), tiling.depth * tiling.fold * tiling.parts
        )

    def blocks(self, tiling: Tiling) -> int:
        return self.view.samples * ceil_div(self.view.channels, tiling.channels) * tiling.parts

    def shared_bytes(self, tiling: Tiling) -> int:
        """The arrays of `Board` in csrc/channel_norm/board.cuh, and then the ring."""
        sum_bytes = self.kernel.sum_bytes
        slots = self.pack if tiling.by_columns else 1
        cells = 0 if self.frozen and self.kernel is FORWARD else slots * sum_bytes
        ring = tiling.ring * self.operands * PACK_BYTES
        return round_up(tiling.channels, _WARP) * (32 + sum_bytes) + tiling.threads * (cells + ring)

    def workspace_bytes(self, tiling: Tiling) -> int:
        """For the sums that pass from one kernel to the next."""
        view = self.view
        partials = view.samples * tiling.parts * view.channels
        if self.kernel is FORWARD:
            sums = 0 if tiling.fused or self.frozen else partials
        elif tiling.fused:
            sums = 0 if view.samples == view.group == 1 else partials
        else:
            sums = partials + view.groups
        return sums * self.kernel.sum_bytes

    def resident(self, card: Card, tiling: Tiling) -> int:
        """The blocks that one multiprocessor runs at once."""
        masked = tiling.by_columns or self.view.width % self.pack
        threads = self.kernel.masked_threads if masked else 1024
        per_block = self.shared_bytes(tiling) + _RESERVED_BYTES
        return min(threads // tiling.threads, (card.shared_bytes + _RESERVED_BYTES) // per_block)


def tilings(card: Card, problem: Problem) -> list[Tiling]:
    found = [
        tiling
        for fused, complete in ((True, _fused), (False, _split))
        for shape in dict.fromkeys(_block_shapes(problem, fused))
        if _fits_either_pass(card, problem, shape)
        for tiling in complete(card, problem, shape)
    ]
    return list(dict.fromkeys(found))


def _packs_touched(length: int, spacing: int, pack: int) -> int:
    """The most aligned packs that a span touches, if it starts at any multiple of `spacing`."""
    return ceil_div(length + pack - gcd(spacing, pack), pack)


def _fits_either_pass(card: Card, problem: Problem, shape: Tiling) -> bool:
    """The backward pass inherits `algorithm=`, so it must be able to run whatever forward can."""
    return all(
        Problem(problem.view, problem.itemsize, kernel, True, False).shared_bytes(
            shape._replace(ring=kernel.ahead)
        )
        <= card.shared_bytes
        for kernel in (FORWARD, BACKWARD)
    )


def _block_shapes(problem: Problem, fused: bool) -> Iterator[Tiling]:
    view = problem.view
    for threads in _BLOCK_THREADS:
        if view.width > 1:
            yield from _run_shapes(problem, fused, threads)
        if view.width == 1 or (view.runs > 1 and view.width <= MAX_COLUMN_WIDTH):
            yield from _column_shapes(problem, fused, threads)


def _column_shapes(problem: Problem, fused: bool, threads: int) -> Iterator[Tiling]:
    view, pack = problem.view, problem.pack
    row = view.channels * view.width
    # A thread keeps its columns only if all its runs start equally far from a pack's boundary.
    period = pack // gcd(row, pack) if view.runs > 1 else 1
    if period > 1 and view.runs % period == 0 and (lanes := row * period // pack) <= threads:
        depth = min(threads // lanes, view.runs // period)
        yield Tiling(fused, True, view.channels, lanes, depth, period)
    unit = lcm(view.group if fused else 1, 1 if row % pack else pack // gcd(view.width, pack))
    for wanted_lanes in (1, 2, 4, 8, 16, 32, 64) if fused else (4, 16, 32, 64):
        tiles = ceil_div(view.channels, round_up(ceil_div(wanted_lanes * pack, view.width), unit))
        channels = min(round_up(ceil_div(view.channels, tiles), unit), view.channels)
        lanes = _packs_touched(channels * view.width, gcd(row, channels * view.width), pack)
        depth = min(threads // lanes // period * period, round_up(view.runs, period))
        if depth:
            yield Tiling(fused, True, channels, lanes, depth)


def _run_shapes(problem: Problem, fused: bool, threads: int) -> Iterator[Tiling]:
    view = problem.view
    unit = view.group if fused else 1
    if unit > threads:
        return
    deepest = next_power_of_two(threads // unit + 1) // 2
    for steps in (2, 8, 32):
        depth = min(next_power_of_two(ceil_div(problem.lane_packs(False), steps)), deepest)
        channels = min(threads // depth // unit * unit, view.channels)
        yield Tiling(fused, False, channels, channels, depth)


def _fused(card: Card, problem: Problem, shape: Tiling) -> Iterator[Tiling]:
    for parts in card.cluster_sizes:
        tiling = shape._replace(parts=parts)
        steps = problem.steps(tiling)
        least = min(steps, problem.kernel.ahead)
        if steps <= _MAX_STEPS:
            yield tiling._replace(ring=least)
        if steps <= _MAX_STEPS and not problem.frozen:
            # What the ring does not keep is read a second time, from L2 if it is still there.
            for resident in (1, 2, 3):
                room = (
                    card.shared_bytes // resident - _RESERVED_BYTES - problem.shared_bytes(tiling)
                )
                ring = min(steps, room // (tiling.threads * problem.operands * PACK_BYTES))
                if ring > least and 6 * ring >= steps:
                    yield tiling._replace(ring=ring)
        if steps == 1:
            return


def _split(card: Card, problem: Problem, shape: Tiling) -> Iterator[Tiling]:
    ahead, steps = problem.kernel.ahead, problem.steps(shape)
    wave = card.multiprocessors * problem.resident(card, shape._replace(ring=ahead))
    for waves in (0.5, 1, 2, 4, 16):
        filling = int(wave * waves) // problem.blocks(shape)
        tiling = shape._replace(parts=min(max(filling, ceil_div(steps, _MAX_STEPS)), steps))
        yield tiling._replace(ring=min(problem.steps(tiling), ahead))
