"""Plans for the norms."""

from collections.abc import Iterator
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
# For each block: the reducer's own shared memory, and what the driver keeps.
_RESERVED_SHARED_BYTES = 3 * 1024
_FLOAT_BYTES = 4


class Sweep(NamedTuple):
    """`RowSweep` of csrc/reduction/norm.h: persistent blocks that walk down the rows."""

    tiling: Tiling
    teams: int  # Sets of `tiling.parts` blocks.
    stages: int  # Rows that a thread has in shared memory or on their way there.

    def __str__(self) -> str:
        return f"{self.tiling},{self.teams}t{self.stages}s"


def propose_forward(card: Card, rows: int, width: int, itemsize: int) -> list[Plan]:
    return [plan_of(tiling) for tiling in register_tilings(card, rows, width, itemsize)]


def propose_backward(
    card: Card, rows: int, width: int, itemsize: int, operands: int, sums: int
) -> list[Plan]:
    """`operands` counts the tensors of the input's size to read, `sums` the parameter gradients."""
    tilings = [
        tiling
        for packs in (2, 4)
        for block in (512, 256)
        for tiling in on_chip_tilings(card, rows, width, itemsize, packs, block, _RESIDENT_THREADS)
    ]
    tilings += [split_tiling(rows, width, itemsize, 2, threads) for threads in (256, 512)]
    sweeps = [
        sweep
        for tiling in dict.fromkeys(tilings)
        for sweep in _sweeps(card, tiling, _stage_bytes(tiling, itemsize, operands), itemsize)
    ]
    return [
        plan_of(
            sweep.tiling,
            sweep,
            sums * sweep.teams * width * _FLOAT_BYTES,
            sweep.stages * _stage_bytes(sweep.tiling, itemsize, operands),
        )
        for sweep in sorted(sweeps, key=_rank)
    ]


def _stage_bytes(tiling: Tiling, itemsize: int, operands: int) -> int:
    edges = ceil_div(PACK_BYTES // itemsize, tiling.packs) if tiling.ragged else 0
    return operands * tiling.block_threads * (tiling.packs * PACK_BYTES + edges * 4)


def _sweeps(card: Card, tiling: Tiling, stage_bytes: int, itemsize: int) -> Iterator[Sweep]:
    for stages in (2, 3, 4):
        fitting = card.shared_bytes // (stages * stage_bytes + _RESERVED_SHARED_BYTES)
        resident = min(_RESIDENT_THREADS // tiling.block_threads, fitting)
        if resident == 0:
            return
        if tiling.exchange == Exchange.CLUSTER:
            teams = resident * card.clusters(tiling.parts)
        else:
            teams = resident * card.multiprocessors // tiling.parts
        # A thread keeps its columns only if all its rows start equally far from a pack's boundary.
        period = PACK_BYTES // gcd(PACK_BYTES, tiling.block_rows * tiling.width * itemsize)
        teams = max(teams // period, 1) * period
        yield Sweep(tiling, min(teams, ceil_div(tiling.rows, tiling.block_rows)), stages)


def _rank(sweep: Sweep) -> tuple[Any, ...]:
    tiling = sweep.tiling
    return tiling.exchange, tiling.parts, tiling.packs, sweep.teams, abs(sweep.stages - 3)
