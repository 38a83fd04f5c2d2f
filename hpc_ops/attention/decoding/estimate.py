"""The microseconds that a launch takes on an H100 when the cache is full, by a fitted model."""

import math
from typing import NamedTuple

from hpc_ops.attention.decoding.launches import DecodeLaunch, Work
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import ceil_div

_BYTES_PER_US = 3.05e6


class _Costs(NamedTuple):
    fixed: float
    traffic: float  # Relative to memory's best rate.
    round: float
    kilobyte: float  # That one hand reads.
    sums: float  # Each thousand, at the end of each key head that one hand takes.
    merged_sums: float  # Each thousand, of the parts of one key head.
    cut: float  # That key heads are cut at all.
    no_room: float  # That a second launch could not be set up beside this one.


_COSTS = {
    "attention_decode": _Costs(3.47, 1.06, 1.28, 0.00483, 0.686, 0.0153, 1.19, 1.33),
    "attention_decode_teams": _Costs(3.28, 1.07, 0.348, 0.0142, 0.614, 0.0147, 0.508, 0.27),
    "attention_decode_streamed": _Costs(2.91, 1.02, 0.399, 0.0162, 0.76, 0.304, 0.609, 1.44),
}


def usable_multiprocessors(card: Card, team: int) -> int:
    """A cluster cannot span GPCs, and larger ones leave more of each unused."""
    return card.multiprocessors - 2 * team * (team > 2)


def microseconds(card: Card, work: Work, launch: DecodeLaunch) -> float:
    costs, shape, size = _COSTS[launch.kernel], launch.shape, work.size
    total = work.key_heads * work.seen * (size.depth + size.value_depth) * work.itemsize
    rounds = ceil_div(work.key_heads * work.rounds(shape.warps), shape.hands)
    kilobytes = total / 1000 * rounds / (work.key_heads * work.rounds(shape.warps))
    key_heads = max(work.key_heads / shape.hands, 1)
    parts = ceil_div(work.rounds(shape.warps), rounds)
    sums = work.rows * work.depth / 1000
    alone = rounds * costs.round + kilobytes * costs.kilobyte
    alone += key_heads * sums * costs.sums
    together = total / _BYTES_PER_US * costs.traffic
    merging = (shape.hands > work.key_heads or work.key_heads % shape.hands > 0) * costs.cut
    merging += (parts - 1) * sums * costs.merged_sums
    is_large = 2 * shape.shared_bytes > card.shared_bytes
    fills = is_large and 2 * shape.hands * shape.row_tiles > usable_multiprocessors(
        card, shape.team
    )
    start = costs.fixed + fills * costs.no_room
    return start + math.cbrt(alone**3 + together**3) + merging
