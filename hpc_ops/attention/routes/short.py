"""The kernels for sequences that fit one block: see csrc/attention/short."""

from collections.abc import Iterator
from typing import NamedTuple

from hpc_ops.attention.problem import FAR, BackwardCall, Call, Problem
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import ceil_div
from hpc_ops.runtime.library import launch
from hpc_ops.runtime.plans import Plan

_WINDOW_SIDE = 64
_WINDOW_DEPTHS = (32, 64, 128)
_WHOLE_HEAD_DEPTH = 64
_WHOLE_HEAD_WIDTHS = (80, 128, 160, 208, 256)
# The side of the general kernels' tiles.
_GENERAL_SIDE = 128
# Past this many blocks on each multiprocessor, a block takes several windows, up to _LONGEST_RUN.
_WINDOW_BLOCKS = 8
_LONGEST_RUN = 4
# Heads are counted in 32 bits, with room for a step past the last.
_MOST_HEADS = 2**30


class WindowLaunch(NamedTuple):
    kernel: str
    depth: int
    general: bool
    slices: int

    def __str__(self) -> str:
        return "window"

    def run(self, device: int, call: Call | BackwardCall) -> None:
        launch(self.kernel, device, call, self[1:])


class WholeHeadLaunch(NamedTuple):
    kernel: str
    width: int
    blocks: int

    def __str__(self) -> str:
        return f"whole/{self.width}"

    def run(self, device: int, call: Call | BackwardCall) -> None:
        launch(self.kernel, device, call, self[1:])


def forward_plans(card: Card, problem: Problem) -> Iterator[Plan]:
    size = problem.size
    # The general kernel spreads a head's tiles over blocks, and leaves out keys that none sees.
    if size.queries > _GENERAL_SIDE and (
        2 * size.batch * size.heads < card.multiprocessors
        or size.keys <= _GENERAL_SIDE
        or (problem.band.right != FAR and size.keys > _WHOLE_HEAD_WIDTHS[-2])
    ):
        return
    yield from _plans(card, problem, "forward")


def backward_plans(card: Card, problem: Problem) -> Iterator[Plan]:
    size = problem.size
    side = max(size.queries, size.keys)
    if side > _GENERAL_SIDE and 4 * size.batch * size.heads < card.multiprocessors:
        return
    # The widest head has no second stage, and gains only where most of its scores count.
    if side > _WHOLE_HEAD_WIDTHS[-2] and (
        problem.band.right != FAR or size.queries <= _GENERAL_SIDE
    ):
        return
    yield from _plans(card, problem, "backward")


def _plans(card: Card, problem: Problem, which: str) -> Iterator[Plan]:
    size = problem.size
    if problem.dtype.itemsize != 2 or problem.longest is not None:
        return
    if size.heads != size.kv_heads or size.batch * size.heads > _MOST_HEADS:
        return
    side, depth = max(size.queries, size.keys), max(size.depth, size.value_depth)
    widths = [width for width in _WHOLE_HEAD_WIDTHS if width >= side]
    if side <= _WINDOW_SIDE and depth <= _WINDOW_DEPTHS[-1]:
        window = _window(card, problem, which, min(d for d in _WINDOW_DEPTHS if d >= depth))
        yield Plan("short", "a window fits one block", window)
    elif widths and card.is_hopper and not problem.general and depth <= _WHOLE_HEAD_DEPTH:
        blocks = min(size.batch * size.heads, card.multiprocessors)
        whole = WholeHeadLaunch(f"attention_whole_head_{which}", widths[0], blocks)
        yield Plan("short", "a whole head fits shared memory", whole)


def _window(card: Card, problem: Problem, which: str, depth: int) -> WindowLaunch:
    size, run = problem.size, 1
    # Elsewhere, more blocks hide the loads better than a second stage does.
    if depth == 32 or (depth == 64 and problem.wants_mask_grad):
        blocks = _WINDOW_BLOCKS * card.multiprocessors
        run = min(ceil_div(size.batch * size.heads, blocks), _LONGEST_RUN)
    slices = ceil_div(size.batch, run)
    return WindowLaunch(f"attention_window_{which}", depth, problem.general, slices)
