"""Plans for quantizing: whole rows in registers, or tiles of 128 x 128."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from hpc_ops.quant.formats import (
    INT4,
    OCTET,
    PER_ROW,
    PER_TENSOR,
    RUN,
    SIZE_LIMIT,
    WHOLE,
    Block,
    scale_shape,
)
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import ceil_div, next_power_of_two, round_up
from hpc_ops.runtime.planner import Planner
from hpc_ops.runtime.plans import Plan

# As in csrc/quant/convert/convert.h.
_SLOTS, _TILE = 4, 128
_WARP = 32
# A shorter row would leave its threads too few loads in flight.
_LEAST_SPAN = 128
_BLOCK_THREADS = 256
# The running maximum and minimum of a block.
RANGE_BYTES = 8


class RowCut(NamedTuple):
    threads: int
    block_threads: int
    # The octets that a thread holds.
    slots: int

    def __str__(self) -> str:
        return f"{self.threads}x{self.slots}/{self.block_threads}"


def _most_threads(itemsize: int) -> int:
    return 2048 // itemsize


def fits_rows(columns: int, itemsize: int, block: Block, measures: bool) -> bool:
    """Whether the kernel of whole rows can take the call."""
    down, across = block
    in_a_warp = across <= _WARP * OCTET and across & (across - 1) == 0
    findable = down == 1 and (in_a_warp or across >= columns)
    return columns <= _most_threads(itemsize) * _SLOTS * OCTET and (findable or not measures)


def span_as_row(rows: int, columns: int, itemsize: int, block: Block, dtype: torch.dtype) -> int:
    """If a dense tensor's blocks are best taken for rows of their own, their length; else 0."""
    down, across = block
    if block == PER_TENSOR:
        span = rows * columns
    elif down == 1 and across >= _LEAST_SPAN and columns % across == 0:
        span = across
    else:
        return 0
    is_whole = dtype != INT4.dtype or math.gcd(span, columns) % RUN == 0
    fits = fits_rows(span, itemsize, PER_ROW, True) and rows * columns // span <= SIZE_LIMIT
    return span if is_whole and fits else 0


def _row_cuts(card: Card, rows: int, columns: int, itemsize: int, block: Block) -> list[RowCut]:
    octets = round_up(columns, RUN) // OCTET
    # The lanes that exchange a run of INT4 codes, or the range of a group.
    least = max(RUN, min(block[1], _WARP * OCTET) if block[1] < columns else WHOLE) // OCTET
    cuts = []
    for slots in range(_SLOTS, 0, -1):
        threads = max(ceil_div(octets, slots), least)
        threads = round_up(threads, _WARP) if threads > _WARP else next_power_of_two(threads)
        if threads <= _most_threads(itemsize):
            together = max(_BLOCK_THREADS // threads, 1)
            cuts.append(RowCut(threads, threads * together, ceil_div(octets, threads)))
    # Many rows want the most bytes in flight; a few finish soonest at two octets a thread.
    if rows * octets <= card.multiprocessors * _BLOCK_THREADS * 4:
        cuts.sort(key=lambda cut: abs(cut.slots - 2) if cut.threads <= 512 else _SLOTS)
    return list(dict.fromkeys(cuts))


def takes_one_pass(rows: int, columns: int, block: Block) -> bool:
    """Whether every block lies inside one tile."""
    pairs = zip(block, (rows, columns), strict=True)
    return all(size <= _TILE or (side and _TILE % side == 0) for side, size in pairs)


def propose(
    card: Card, rows: int, columns: int, itemsize: int, block: Block, measures: bool, turns: bool
) -> Iterator[Plan]:
    if not turns and fits_rows(columns, itemsize, block, measures):
        for cut in _row_cuts(card, rows, columns, itemsize, block):
            yield Plan("rows", "a row fits in registers", cut)
    if not measures or takes_one_pass(rows, columns, block):
        yield Plan("tiles", "no tile needs another's values")
    else:
        down, across = scale_shape(rows, columns, block)
        reason = "blocks span tiles, so one pass measures and another converts"
        yield Plan("tiles", reason, workspace_bytes=down * across * RANGE_BYTES)


planner = Planner("quant.quantize", propose)
