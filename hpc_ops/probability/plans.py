"""Plans for a tensor seen as [outer, length, inner], with one distribution along each `length`."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from hpc_ops.reduction import tiling
from hpc_ops.reduction.tiling import WARP, Exchange, Tiling, on_chip_tilings, plan_of, split_tiling
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import PACK_BYTES, ceil_div, next_power_of_two, round_up
from hpc_ops.runtime.plans import Plan

ALGORITHMS = ("columns", "staged", *tiling.ALGORITHMS)
# kColumnVector, kMaxColumnThreads and kMaxStagedThreads of csrc/probability/layout.h.
_VECTOR = 4
_MAX_THREADS = 512
# The room for any operation's statistic.
_PARTIAL_BYTES = 16
# kMaxTotalBlocks of csrc/probability/cross_entropy.h, and a `Term`.
_SUBTOTALS = 256
_TERM_BYTES = 8
# One more than a power of two, for the pack that such a width gains when it starts inside one.
_MOST_PACKS = 9
# From here on, a ragged row's two ends cost the row kernel little.
_STAGED_ROW_BYTES = 768
_STAGED_BLOCK_BYTES = 64 * 1024
# With fewer packs for each multiprocessor, latency counts and not throughput.
_FEW_PACKS = 2048


class Problem(NamedTuple):
    outer: int
    length: int
    inner: int
    itemsize: int  # Of the widest operand.
    inputs: int  # Tensors of this size that the kernel reads.


class Staged(NamedTuple):
    """`StagedTiling` of csrc/probability/layout.h."""

    rows: int
    width: int
    across: int  # A block's threads that take different rows.
    down: int  # Threads that share a row.
    block_rows: int

    def __str__(self) -> str:
        return f"{self.down}x{self.across}/{self.block_rows}"


class Columns(NamedTuple):
    """`ColumnTiling` of csrc/probability/layout.h."""

    outer: int
    length: int
    inner: int
    vector: int  # Neighbouring columns that a thread takes.
    across: int  # A block's threads, side by side
    down: int  # and along the columns.
    parts: int  # Blocks that share a column,
    span: int  # and the elements of each but the last.

    def __str__(self) -> str:
        return f"{self.parts}x{self.down}x{self.across}"


class Layout(NamedTuple):
    """`Layout` of csrc/probability/layout.h. All tilings but one are zeros."""

    rows: tuple[Any, ...] = (0,) * len(Tiling._fields)
    staged: tuple[int, ...] = (0,) * len(Staged._fields)
    columns: tuple[int, ...] = (0,) * len(Columns._fields)
    ahead: int = 0  # The distance in rows of a prefetch into L2.

    def __str__(self) -> str:
        (used,) = (part for part in self[:3] if part[0])
        return f"{used}+{self.ahead}" if self.ahead else str(used)


def propose_softmax(card: Card, *sizes: int) -> list[Plan]:
    problem = Problem(*sizes)
    choices = (2, 4, _MOST_PACKS) if problem.inputs == 1 else (2, 4)
    return _propose(card, problem, choices, most_threads=1024)


def propose_loss(card: Card, *sizes: int) -> list[Plan]:
    problem = Problem(*sizes)
    terms = (_SUBTOTALS + round_up(problem.outer * problem.inner, 2)) * _TERM_BYTES
    plans = _propose_loss(card, problem, (4, _MOST_PACKS) if problem.inputs == 1 else (4,))
    return [plan._replace(workspace_bytes=terms + plan.workspace_bytes) for plan in plans]


def propose_loss_backward(card: Card, *sizes: int) -> list[Plan]:
    return [plan._replace(workspace_bytes=0) for plan in _propose_loss(card, Problem(*sizes), (4,))]


def _propose_loss(card: Card, problem: Problem, choices: tuple[int, ...]) -> list[Plan]:
    """Neither pass needs a whole row at once, so a long one is split and still read once."""
    return _propose(card.portable(), problem, choices, most_threads=256)


def _propose(
    card: Card, problem: Problem, choices: tuple[int, ...], most_threads: int
) -> list[Plan]:
    """`choices` are the packs for each thread that the row kernel was compiled for."""
    if problem.inner > 1:
        return [_column_plan(columns) for columns in dict.fromkeys(_columns(card, problem))]
    rows = [plan_of(row, Layout(row)) for row in _rows(card, problem, choices, most_threads)]
    staged = list(dict.fromkeys(_staged_plans(problem)))
    plans = rows + staged if _is_small(card, problem) else staged + rows
    return [*plans, _column_plan(next(_columns(card, problem)))]


def _is_small(card: Card, problem: Problem) -> bool:
    packs = problem.outer * ceil_div(problem.length * problem.itemsize, PACK_BYTES)
    return packs <= card.multiprocessors * _FEW_PACKS


def _rows(
    card: Card, problem: Problem, choices: tuple[int, ...], most_threads: int
) -> list[Tiling]:
    sizes = problem.outer, problem.length, problem.itemsize
    tilings = [
        row
        for packs in choices
        for row in (
            *on_chip_tilings(card, *sizes, packs, 128, most_threads),
            split_tiling(*sizes, packs, 128),
            split_tiling(*sizes, packs, 256),
        )
    ]
    # Many packs spread a thread's fixed costs, but a row needs enough threads to fill cache lines.
    row_packs = problem.length * problem.itemsize // PACK_BYTES
    small = _is_small(card, problem)
    wanted = 2 if small or row_packs <= 16 else 4 if row_packs <= 32 else _MOST_PACKS

    def rank(row: Tiling) -> tuple[int, ...]:
        is_split = row.exchange == Exchange.WORKSPACE
        packs = max(wanted, 4) if is_split else wanted
        return is_split, row.threads > 512, abs(row.packs - packs), row.threads > 256, row.parts

    return sorted(dict.fromkeys(tilings), key=rank)


def _staged_plans(problem: Problem) -> Iterator[Plan]:
    rows, width, _, itemsize, inputs = problem
    if width * itemsize % PACK_BYTES == 0 or width * itemsize > 2 * _STAGED_ROW_BYTES:
        return
    # If the widest operand is fp32, a 16-bit one may need room beside it.
    row_bytes = width * (inputs * itemsize + (2 if itemsize == 4 else 0))
    for each, threads in ((80, 128), (40, 128), (160, 128), (80, 256), (80, 64), (160, 64)):
        each = each * 2 // (inputs * itemsize)
        down = next_power_of_two(ceil_div(width, each))
        across = max(threads // down, WARP)
        block_rows = across * max(each // width, 1)
        shared = block_rows * row_bytes
        if shared <= _STAGED_BLOCK_BYTES and across * down <= _MAX_THREADS:
            layout = Layout(staged=Staged(rows, width, across, down, block_rows))
            reason = f"a block takes {block_rows} short rows in shared memory"
            yield Plan("staged", reason, layout, 0, shared + _MAX_THREADS * _PARTIAL_BYTES)


def _columns(card: Card, problem: Problem) -> Iterator[Columns]:
    outer, length, inner, itemsize, _ = problem
    vector = 1 if inner % _VECTOR else _VECTOR
    batch = 16 if vector == 1 else 8
    batches, lanes = ceil_div(length, batch), outer * inner // vector
    for depth in (4, 1, 2, 8):
        for block, line in ((128, 128), (256, 128), (256, 64), (512, 128), (512, 64), (512, 32)):
            side_by_side = min(next_power_of_two(inner // vector), line // (vector * itemsize), WARP)
            # A thread takes several batches, unless the card would be short of threads.
            each = max(min(depth, lanes * batches // (card.multiprocessors * 1024)), 1)
            down = min(next_power_of_two(ceil_div(batches, each)), block // side_by_side)
            across = block // down
            # Each part merges the statistics of all of them, which should take it one batch at most.
            most_parts = min(ceil_div(batches, down), down * batch)
            wanted = 1024 * card.multiprocessors // (block * ceil_div(lanes, across))
            span = ceil_div(batches, down * max(min(wanted, most_parts), 1)) * down * batch
            yield Columns(outer, length, inner, vector, across, down, ceil_div(length, span), span)


def _column_plan(columns: Columns) -> Plan:
    reason = f"{columns.parts * columns.down} threads walk down each column"
    partials = columns.outer * columns.inner * columns.parts * (columns.parts > 1)
    return Plan("columns", reason, Layout(columns=columns), partials * _PARTIAL_BYTES)
