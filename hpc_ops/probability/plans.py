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
SUBTOTALS = 256
_TERM_BYTES = 8
# One more than a power of two, for the pack that such a width gains when it starts inside one.
_MOST_PACKS = 9
# Rows that start on a multiple of this suit the row kernel, and would conflict in shared memory.
_TIDY_ROW_BYTES = 64
# Beyond this, an untidy row's two ends cost the row kernel little.
_STAGED_ROW_BYTES = 1152
_STAGED_BLOCK_BYTES = 64 * 1024
# With fewer packs for each multiprocessor, latency counts and not throughput.
_FEW_PACKS = 2048
# What keeps a multiprocessor's memory pipeline full.
_BUSY_THREADS = 1024
_LINE_BYTES = 128
# Rows of this size are prefetched into L2, this far ahead.
_PREFETCHED_ROW_BYTES = 4096
_PREFETCH_DISTANCE_BYTES = 5 << 20


class Problem(NamedTuple):
    outer: int
    length: int
    inner: int
    itemsize: int  # Of the widest operand.
    inputs: int  # Tensors of this size that the kernel reads.

    @property
    def row_bytes(self) -> int:
        return self.length * self.itemsize

    @property
    def row_packs(self) -> int:
        return ceil_div(self.row_bytes, PACK_BYTES)

    def is_small(self, card: Card) -> bool:
        return self.outer * self.row_packs <= card.multiprocessors * _FEW_PACKS


class Staged(NamedTuple):
    """`StagedTiling` of csrc/probability/layout.h."""

    rows: int
    width: int
    step: int  # Elements for each access.
    across: int  # A block's threads that take different rows.
    down: int  # Threads that share a row,
    span: int  # and the elements of each.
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
        return str(used)


def propose_softmax(card: Card, *sizes: int) -> list[Plan]:
    problem = Problem(*sizes)
    choices = (2, 4, _MOST_PACKS) if problem.inputs == 1 else (2, 4)
    return _propose(card, problem, choices, most_threads=1024)


def propose_loss(card: Card, *sizes: int) -> list[Plan]:
    problem = Problem(*sizes)
    terms = (SUBTOTALS + round_up(problem.outer * problem.inner, 2)) * _TERM_BYTES
    plans = _propose_loss(card, problem, (4, _MOST_PACKS) if problem.inputs == 1 else (4,))
    return [plan._replace(workspace_bytes=terms + plan.workspace_bytes) for plan in plans]


def propose_loss_backward(card: Card, *sizes: int) -> list[Plan]:
    return [plan._replace(workspace_bytes=0) for plan in _propose_loss(card, Problem(*sizes), (4,))]


def propose_in_place(card: Card, rows: int, width: int, itemsize: int) -> list[Plan]:
    """For csrc/loss/logits_to_gradient.cu, which has only the row kernel."""
    problem = Problem(rows, width, 1, itemsize, 1)
    return _row_plans(card, problem, (4, _MOST_PACKS), most_threads=1024)


def _propose_loss(card: Card, problem: Problem, choices: tuple[int, ...]) -> list[Plan]:
    """Neither pass needs a whole row at once, so a long one is split and still read once."""
    one_block = card._replace(resident_clusters=card.resident_clusters[:1])
    return _propose(one_block, problem, choices, most_threads=256)


def _propose(
    card: Card, problem: Problem, choices: tuple[int, ...], most_threads: int
) -> list[Plan]:
    """`choices` are the packs for each thread that the row kernel was compiled for."""
    if problem.inner > 1:
        return [_column_plan(columns) for columns in dict.fromkeys(_columns(card, problem))]
    rows = _row_plans(card, problem, choices, most_threads)
    staged = list(dict.fromkeys(_staged_plans(card, problem)))
    plans = rows + staged if _prefers_rows(card, problem) else staged + rows
    return [*plans, _column_plan(next(_columns(card, problem)))]


def _row_plans(
    card: Card, problem: Problem, choices: tuple[int, ...], most_threads: int
) -> list[Plan]:
    ahead = _prefetch_distance(card, problem)
    tilings = _rows(card, problem, choices, most_threads)
    return [plan_of(row, Layout(row, ahead=ahead)) for row in tilings]


def _prefers_rows(card: Card, problem: Problem) -> bool:
    """Staging has the better throughput, but until it fills a few waves, the worse latency."""
    if problem.row_bytes < _TIDY_ROW_BYTES:
        limit = _FEW_PACKS // 16
    elif problem.row_bytes * problem.itemsize < 512:
        limit = _FEW_PACKS
    else:
        limit = _FEW_PACKS * 5
    return problem.outer * problem.row_packs <= card.multiprocessors * limit


def _prefetch_distance(card: Card, problem: Problem) -> int:
    if not card.is_hopper or problem.row_bytes < _PREFETCHED_ROW_BYTES:
        return 0
    return _PREFETCH_DISTANCE_BYTES // problem.row_bytes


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
    # Parts of 512 threads, in a cluster whose size need not be a power of two.
    largest = split_tiling(*sizes, choices[-1], 512)
    if 2 < largest.parts <= card.cluster_sizes[-1]:
        tilings.append(largest._replace(exchange=Exchange.CLUSTER))
    # Many packs spread a thread's fixed costs, but a row needs enough threads to fill cache lines.
    tidy = problem.row_bytes % _TIDY_ROW_BYTES == 0
    fewest_threads = 1 if tidy or problem.row_packs <= 8 else 8
    if problem.is_small(card) or problem.row_packs <= 8 or (tidy and problem.row_packs == 16):
        wanted = 2
    elif problem.row_packs <= (2 if tidy else 8) * _MOST_PACKS:
        wanted = 4
    elif 2 in choices and tidy and problem.row_packs.bit_count() == 1 and problem.row_packs <= 512:
        # With no lane idle, softmax gains a little from more threads. The loss does not.
        wanted = 4
    else:
        wanted = _MOST_PACKS

    def rank(row: Tiling) -> tuple[int, ...]:
        is_split = row.exchange == Exchange.WORKSPACE
        packs = max(wanted, 4) if is_split else wanted
        threads = row.threads
        idle_registers = _BUSY_THREADS % threads >= _BUSY_THREADS // 4
        return (
            is_split,
            not fewest_threads <= threads <= 512,
            abs(row.packs - packs),
            threads > 256,
            idle_registers,
            not is_split and row.parts not in card.cluster_sizes,
            row.parts,
        )

    return sorted(dict.fromkeys(tilings), key=rank)


def _staged_plans(card: Card, problem: Problem) -> Iterator[Plan]:
    rows, width, _, itemsize, inputs = problem
    if problem.row_bytes % _TIDY_ROW_BYTES == 0 or problem.row_bytes > _STAGED_ROW_BYTES:
        return
    # If the widest operand is fp32, a 16-bit one may need room beside it.
    room = width * (inputs * itemsize + (2 if itemsize == 4 else 0))
    for thread_bytes in (160, 80):
        elements = thread_bytes // (inputs * itemsize)
        down = next_power_of_two(ceil_div(width, elements))
        across = 256 if problem.row_bytes <= 8 else max(128 // down, WARP)
        # A thread takes several very short rows, unless the card would be short of threads.
        turns = min(
            elements // (2 * width), 8, ceil_div(rows, 4 * card.multiprocessors * _BUSY_THREADS)
        )
        block_rows = across * max(turns, 1)
        if block_rows * room > _STAGED_BLOCK_BYTES or across * down > _MAX_THREADS:
            continue
        if problem.row_bytes % PACK_BYTES == 0:
            step = PACK_BYTES // itemsize
        else:
            step = 1 if width < 8 else 2
        span = ceil_div(width // step, down) * step
        layout = Layout(staged=Staged(rows, width, step, across, down, span, block_rows))
        reason = f"a block takes {block_rows} short rows in shared memory"
        yield Plan("staged", reason, layout, 0, block_rows * room + _MAX_THREADS * _PARTIAL_BYTES)


def _columns(card: Card, problem: Problem) -> Iterator[Columns]:
    outer, length, inner, itemsize, inputs = problem
    vector = 1 if inner % _VECTOR else _VECTOR
    batch = 16 if vector == 1 else 8
    batches, lanes = ceil_div(length, batch), outer * inner // vector
    busy_threads = card.multiprocessors * _BUSY_THREADS
    side_by_side = min(next_power_of_two(inner // vector), _LINE_BYTES // (vector * itemsize), WARP)
    for depth, most_threads in ((3, _MAX_THREADS), (3, 256), (6, 256)):
        # What a thread reads twice should still be in L1, and the card should have threads enough.
        each = max(min(depth, lanes * batches * inputs // busy_threads), inputs)
        down = min(
            next_power_of_two(ceil_div(batches * inputs, each)), most_threads // side_by_side
        )
        across = max(side_by_side, 128 // down)
        # Each part merges the statistics of all of them, which should take it one batch at most.
        most_parts = min(ceil_div(batches, down), down * batch)
        wanted = busy_threads // (across * down * ceil_div(lanes, across))
        span = ceil_div(batches, down * max(min(wanted, most_parts), 1)) * down * batch
        yield Columns(outer, length, inner, vector, across, down, ceil_div(length, span), span)


def _column_plan(columns: Columns) -> Plan:
    reason = f"{columns.parts * columns.down} threads walk down each column"
    partials = columns.outer * columns.inner * columns.parts * (columns.parts > 1)
    return Plan("columns", reason, Layout(columns=columns), partials * _PARTIAL_BYTES)
