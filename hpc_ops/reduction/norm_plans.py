"""Plans for the norms."""

from itertools import product
from math import gcd
from typing import Any, NamedTuple

from hpc_ops.reduction.tiling import (
    Exchange,
    Tiling,
    on_chip_tilings,
    plan_of,
    register_tilings,
    split_tiling,
)
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import PACK_BYTES, ceil_div
from hpc_ops.runtime.plans import Plan

# At 128 registers each, the backward kernel's threads on one multiprocessor.
_RESIDENT_THREADS = 512
# For each block: the reducer's own shared memory, and what the driver keeps beyond the limit.
_RESERVED_SHARED_BYTES = 3 * 1024
_DRIVER_SHARED_BYTES = 1024
_FLOAT_BYTES = 4


class Sweep(NamedTuple):
    """`RowSweep` of csrc/reduction/norm.h: persistent blocks that walk down the rows."""

    tiling: Tiling
    teams: int  # Sets of `tiling.parts` blocks.
    stages: int = 0  # In backward: rows that a thread has in shared memory or on their way.

    def __str__(self) -> str:
        return f"{self.tiling},{self.teams}t{self.stages}s"


def propose_forward(card: Card, rows: int, width: int, itemsize: int) -> list[Plan]:
    plans = []
    for tiling in register_tilings(card, rows, width, itemsize):
        sweeps = [Sweep(tiling, ceil_div(rows, tiling.block_rows))]
        if tiling.packs == 8 and tiling.block_rows == 1 and tiling.threads <= 640:
            sweeps.append(Sweep(tiling, _teams(card, tiling, itemsize, 640 // tiling.threads)))
        plans += [plan_of(tiling, sweep) for sweep in dict.fromkeys(sweeps)]
    return plans


def propose_backward(
    card: Card, rows: int, width: int, itemsize: int, operands: int, sums: int
) -> list[Plan]:
    """`operands` counts the tensors of the input's size to read, `sums` the parameter gradients."""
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
        block_bytes = shared_bytes + _RESERVED_SHARED_BYTES + _DRIVER_SHARED_BYTES
        fitting = (card.shared_bytes + _DRIVER_SHARED_BYTES) // block_bytes
        resident = min(_RESIDENT_THREADS // tiling.block_threads, fitting)
        if resident:
            sweep = Sweep(tiling, _teams(card, tiling, itemsize, resident), stages)
            partials = sums * sweep.teams * width * _FLOAT_BYTES
            plans.append(plan_of(tiling, sweep, partials, shared_bytes))
    return sorted(plans, key=lambda plan: _rank(plan.config))


def _shared_bytes(tiling: Tiling, itemsize: int, operands: int, stages: int) -> int:
    """The ring, and the weights in fp32 if a thread has too many for its registers."""
    elements = tiling.packs * PACK_BYTES // itemsize
    weight_bytes = _FLOAT_BYTES if elements > 16 else 0
    return tiling.block_threads * elements * (stages * operands * itemsize + weight_bytes)


def _teams(card: Card, tiling: Tiling, itemsize: int, resident: int) -> int:
    """As many as run at once, with `resident` blocks on each multiprocessor."""
    if tiling.exchange == Exchange.CLUSTER:
        teams = resident * card.clusters(tiling.parts)
    else:
        teams = resident * card.multiprocessors // tiling.parts
    # A thread keeps its columns only if all its rows start equally far from a pack's boundary.
    period = PACK_BYTES // gcd(PACK_BYTES, tiling.block_rows * tiling.width * itemsize)
    return min(max(teams // period, 1) * period, ceil_div(tiling.rows, tiling.block_rows))


def _rank(sweep: Sweep) -> tuple[Any, ...]:
    tiling = sweep.tiling
    return tiling.exchange, tiling.parts, tiling.packs, sweep.teams, sweep.stages
