"""Plans for the norms."""

from collections.abc import Iterator
from itertools import product
from math import gcd
from typing import Any, NamedTuple

from hpc_ops.reduction.tiling import (
    WARP,
    Exchange,
    Tiling,
    on_chip_tilings,
    plan_of,
    split_tiling,
)
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import PACK_BYTES, ceil_div
from hpc_ops.runtime.plans import Plan

# At 128 registers each, a persistent kernel's threads on one multiprocessor.
_RESIDENT_THREADS = 512
# For each block: the reducer's own shared memory, and what the driver keeps beyond the limit.
_RESERVED_SHARED_BYTES = 3 * 1024
_DRIVER_SHARED_BYTES = 1024
_FLOAT_BYTES = 4
# What a team's start costs, with the fetch of its parameters, in the time of a row.
_START_ROWS = 2
# A shorter row cannot repay a cluster's barrier.
_FORWARD_SPREAD_WIDTH, _BACKWARD_SPREAD_WIDTH = 10240, 5120


class Sweep(NamedTuple):
    """`RowSweep` of csrc/reduction/norm.h: persistent blocks that walk down the rows."""

    tiling: Tiling
    teams: int  # Sets of `tiling.parts` blocks.
    steps: int = 1
    stages: int = 0  # Rows that a thread has in shared memory or on their way there.

    def __str__(self) -> str:
        ring = f",{self.teams}t{self.stages}s" if self.stages else ""
        return f"{self.tiling}{ring}"


def propose_forward(
    card: Card, rows: int, width: int, itemsize: int, operands: int, fp32_parameters: bool
) -> list[Plan]:
    """`operands` counts the tensors of the input's size to read."""
    ragged = width * itemsize % PACK_BYTES != 0
    most_packs = 4 if fp32_parameters else 7 if ragged else 8  # What the registers hold.
    tilings = dict.fromkeys(
        # Rows that take a barrier cannot share a block: one of them may need a second pass.
        tiling._replace(block_threads=tiling.threads) if tiling.threads > WARP else tiling
        for packs, block in product((2, 4, most_packs), (128, 256))
        for tiling in (
            *on_chip_tilings(card, rows, width, itemsize, packs, block, 1024),
            split_tiling(rows, width, itemsize, packs, 256),
        )
    )
    plans = [
        plan_of(tiling, Sweep(tiling, ceil_div(rows, tiling.block_rows)))
        for tiling in tilings
        if tiling.packs <= 4 or not ragged
    ]
    for tiling, stages in product(tilings, (1, 2)):
        if tiling.packs >= 4 and tiling.exchange != Exchange.WORKSPACE:
            shared_bytes = stages * operands * tiling.block_threads * tiling.packs * PACK_BYTES
            if sweep := _sweep(card, tiling, itemsize, stages, shared_bytes, in_waves=True):
                plans.append(plan_of(tiling, sweep, 0, shared_bytes))
    plans.sort(key=lambda plan: _forward_rank(card, plan.config, itemsize))
    staged = list(_staged_plans(card, rows, width, itemsize, operands))
    return staged + plans if rows >= 256 * card.multiprocessors else plans + staged


def _staged_plans(
    card: Card, rows: int, width: int, itemsize: int, operands: int
) -> Iterator[Plan]:
    """A thread for each short, ragged row, which it holds in shared memory and in no packs."""
    row_bytes = width * itemsize
    for threads in (128, 64) if row_bytes % PACK_BYTES and row_bytes < 400 else ():
        shared_bytes = operands * threads * row_bytes + 2 * width * _FLOAT_BYTES
        if shared_bytes <= card.shared_bytes:
            tiling = Tiling(rows, width, 1, width, 1, threads, 0, True, Exchange.NONE)
            yield plan_of(tiling, Sweep(tiling, tiling.blocks), 0, shared_bytes)


def propose_backward(
    card: Card, rows: int, width: int, itemsize: int, operands: int, sums: int
) -> list[Plan]:
    """`operands` counts the tensors of the input's size to read, `sums` the column sums."""
    tilings = [
        tiling
        for packs in (2, 4)
        for block in (512, 256, 128)
        for tiling in on_chip_tilings(card, rows, width, itemsize, packs, block, _RESIDENT_THREADS)
    ]
    tilings += [split_tiling(rows, width, itemsize, 2, threads) for threads in (256, 512)]
    plans = []
    for tiling, stages in product(dict.fromkeys(tilings), (2, 3)):
        shared_bytes = _shared_bytes(tiling, itemsize, operands, stages)
        if sweep := _sweep(card, tiling, itemsize, stages, shared_bytes):
            partials = sums * sweep.teams * width * _FLOAT_BYTES
            plans.append(plan_of(tiling, sweep, partials, shared_bytes))
    return sorted(plans, key=lambda plan: _backward_rank(card, plan.config, itemsize))


def _shared_bytes(tiling: Tiling, itemsize: int, operands: int, stages: int) -> int:
    """The ring, and the weights in fp32 if a thread has too many for its registers."""
    elements = tiling.packs * PACK_BYTES // itemsize
    weight_bytes = _FLOAT_BYTES if elements > 16 else 0
    return tiling.block_threads * elements * (stages * operands * itemsize + weight_bytes)


def _sweep(
    card: Card,
    tiling: Tiling,
    itemsize: int,
    stages: int,
    shared_bytes: int,
    in_waves: bool = False,
) -> Sweep | None:
    """With as many teams as run at once, if a block fits at all; `in_waves` allows more."""
    block_bytes = shared_bytes + _RESERVED_SHARED_BYTES + _DRIVER_SHARED_BYTES
    fitting = (card.shared_bytes + _DRIVER_SHARED_BYTES) // block_bytes
    resident = min(_RESIDENT_THREADS // tiling.block_threads, fitting)
    if resident == 0:
        return None
    if tiling.exchange == Exchange.CLUSTER:
        teams = resident * card.clusters(tiling.parts)
    else:
        teams = resident * card.multiprocessors // tiling.parts
    # A thread keeps its columns only if all its rows start equally far from a pack's boundary.
    period = PACK_BYTES // gcd(PACK_BYTES, tiling.block_rows * tiling.width * itemsize)
    needed = ceil_div(tiling.rows, tiling.block_rows)
    choices = [min(max(waves * teams // period, 1) * period, needed) for waves in range(1, 9)]
    best = choices[0]
    if in_waves and best < 0.75 * teams:
        # Whole periods would leave much of the card idle, which several waves even out.
        best = min(choices, key=lambda n: ceil_div(n, teams) * (needed / n + _START_ROWS))
    return Sweep(tiling, best, ceil_div(needed, best), stages)


def _is_sparse(tiling: Tiling, itemsize: int) -> bool:
    """Whether the row leaves so many slots empty that instructions, not bytes, set the time."""
    return tiling.span * itemsize < 0.6 * tiling.threads * tiling.packs * PACK_BYTES


def _parts_rank(card: Card, tiling: Tiling, least_width: int) -> int:
    """Rows are cut as little as possible, unless they are long and would leave the card idle."""
    is_long = tiling.width >= least_width and tiling.exchange == Exchange.CLUSTER
    return -tiling.parts if is_long and tiling.rows <= card.clusters(tiling.parts) else tiling.parts


def _forward_rank(card: Card, sweep: Sweep, itemsize: int) -> tuple[Any, ...]:
    tiling = sweep.tiling
    row_packs = ceil_div(tiling.width * itemsize, PACK_BYTES)
    # Until the card is full, the time is one thread's latency.
    small = tiling.rows * row_packs <= card.multiprocessors * 2048
    packs = 2 if small or row_packs <= 8 else 4 if row_packs <= 1024 else 8
    threads = 256 if tiling.parts > 1 and not small else 512
    # Persistent blocks lose about a tenth of the bandwidth, so fetching parameters must cost more.
    if tiling.ragged:
        repeats = tiling.rows > 3 * card.multiprocessors
        sweeps = repeats and (row_packs > 1024 or _is_sparse(tiling, itemsize))
    else:
        sweeps = row_packs > 16384
    return (
        tiling.exchange == Exchange.WORKSPACE,
        tiling.threads > 512,
        bool(sweep.stages) != (sweeps and not small),
        abs(tiling.packs - packs),
        tiling.threads > threads,
        _parts_rank(card, tiling, _FORWARD_SPREAD_WIDTH),
        -tiling.block_threads if sweep.stages else 0,
        abs(sweep.stages - (2 if tiling.threads <= WARP else 1)),
    )


def _backward_rank(card: Card, sweep: Sweep, itemsize: int) -> tuple[Any, ...]:
    tiling = sweep.tiling
    row_packs = ceil_div(tiling.width * itemsize, PACK_BYTES)
    # Four packs take fewer instructions for each byte, which pays only on long, sparse sweeps.
    long = tiling.rows * row_packs >= card.multiprocessors * 32768 and row_packs >= 16
    fills_card = tiling.rows * tiling.threads > card.multiprocessors * 256
    brief = tiling.rows * row_packs < card.multiprocessors * 8192
    if brief and tiling.threads <= (WARP // 4 if fills_card else 2 * WARP):
        block = 128  # A block's rows add up their column sums one after another.
    else:
        block = 512 if fills_card and (tiling.ragged or tiling.threads > 128) else 256
    return (
        tiling.exchange == Exchange.WORKSPACE,
        # A short sweep cannot repay the start of a thread with four packs.
        tiling.packs == 4 and not long and tiling.parts * tiling.threads <= _RESIDENT_THREADS * 2,
        _parts_rank(card, tiling, _BACKWARD_SPREAD_WIDTH),
        tiling.packs == 2 and long and _is_sparse(tiling, itemsize),
        tiling.packs,
        abs(tiling.block_threads - block),
        sweep.stages,
    )
