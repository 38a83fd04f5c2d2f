"""The ways to spread rows over threads, from part of a warp to many blocks for each row."""

from collections.abc import Iterator
from enum import IntEnum
from math import gcd
from typing import Any, NamedTuple

from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import PACK_BYTES, ceil_div, next_power_of_two, round_up
from hpc_ops.runtime.plans import Plan

ALGORITHMS = ("split", "on_chip")
WARP = 32
# The room for one part's statistics: kStatisticWords of csrc/device/row_reducer.cuh.
_STATISTIC_BYTES = 32
# Parts start a whole number of cache lines apart.
_LINE_BYTES = 128


class Exchange(IntEnum):
    """How the blocks that share a row combine their statistics."""

    NONE = 0
    CLUSTER = 1
    WORKSPACE = 2


class Tiling(NamedTuple):
    """`RowTiling` of csrc/device/row_tiling.h."""

    rows: int
    width: int
    parts: int  # Blocks that share a row,
    span: int  # and the columns of each but the last.
    threads: int  # For one part of one row.
    block_threads: int
    packs: int  # The most that a thread holds.
    ragged: bool
    exchange: Exchange

    @property
    def block_rows(self) -> int:
        return self.block_threads // self.threads

    @property
    def blocks(self) -> int:
        return ceil_div(self.rows, self.block_rows) * self.parts

    @property
    def exchange_bytes(self) -> int:
        return self.rows * self.parts * _STATISTIC_BYTES * (self.exchange == Exchange.WORKSPACE)

    def __str__(self) -> str:
        return f"{self.parts}x{self.threads}x{self.packs}/{self.block_threads}"


def on_chip_tilings(
    card: Card, rows: int, width: int, itemsize: int, packs: int, block: int, most_threads: int
) -> Iterator[Tiling]:
    """Those that read a row once. Narrow rows share a block of up to `block` threads."""
    for parts in card.cluster_sizes:
        exchange = Exchange.CLUSTER if parts > 1 else Exchange.NONE
        span = width if parts == 1 else round_up(ceil_div(width, parts), _LINE_BYTES // itemsize)
        tiling = _tile(rows, width, itemsize, span, packs, exchange)
        if tiling.threads > most_threads:
            continue
        if parts == 1:
            yield tiling._replace(block_threads=max(block // tiling.threads, 1) * tiling.threads)
        elif tiling.parts == parts and tiling.threads >= 4 * WARP:
            yield tiling


def split_tiling(rows: int, width: int, itemsize: int, packs: int, threads: int) -> Tiling:
    """One that reads a row twice, in two launches, and so takes any width on any card."""
    slack = _LINE_BYTES if width * itemsize % PACK_BYTES else 0
    parts = ceil_div(width * itemsize, threads * packs * PACK_BYTES - slack)
    span = round_up(ceil_div(width, parts), _LINE_BYTES // itemsize)
    return _tile(rows, width, itemsize, span, packs, Exchange.WORKSPACE)


def _tile(
    rows: int, width: int, itemsize: int, span: int, packs: int, exchange: Exchange
) -> Tiling:
    ragged = width * itemsize % PACK_BYTES != 0
    # A ragged row may start this far into its first pack. Its two ends take a thread each.
    lead = PACK_BYTES - gcd(PACK_BYTES, width * itemsize)
    needed = ceil_div(span * itemsize + lead, packs * PACK_BYTES)
    needed = max(needed, WARP if exchange else 2 if ragged else 1)
    threads = next_power_of_two(needed) if needed <= WARP else round_up(needed, WARP)
    return Tiling(
        rows, width, ceil_div(width, span), span, threads, threads, packs, ragged, exchange
    )


def plan_of(tiling: Tiling, config: Any = None, scratch: int = 0, shared_bytes: int = 0) -> Plan:
    if tiling.exchange == Exchange.WORKSPACE:
        algorithm, reason = "split", f"each row is measured, then finished, in {tiling.parts} parts"
    elif tiling.exchange == Exchange.CLUSTER:
        algorithm, reason = "on_chip", f"a cluster of {tiling.parts} blocks holds a row"
    else:
        algorithm, reason = "on_chip", f"{tiling.threads} threads hold a row"
    return Plan(algorithm, reason, config or tiling, tiling.exchange_bytes + scratch, shared_bytes)


def inherited(algorithm: str | None) -> str | None:
    """The algorithm for backward, whose rows may not fit on chip where forward's did."""
    return "split" if algorithm is not None and algorithm.startswith("split") else None
