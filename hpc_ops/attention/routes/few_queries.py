"""The decoding kernels, for the forward pass of so few queries that larger tiles would be empty."""

from collections.abc import Iterator
from typing import NamedTuple

from hpc_ops.attention.decoding import launches, planning
from hpc_ops.attention.problem import Call, Problem
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import ceil_div
from hpc_ops.runtime.plans import Plan

_MOST_QUERIES = 32


class FewQueriesLaunch(NamedTuple):
    launch: launches.DecodeLaunch
    # A problem has no strides, and the streamed kernel takes only rows that follow each other.
    for_rows_apart: launches.DecodeLaunch

    def __str__(self) -> str:
        return str(self.launch)

    def run(self, device: int, call: Call) -> None:
        size = call.size
        cache = (
            (call.k, 1, size.depth, True),
            (call.v, 1, size.value_depth, True),
            (None, 0, 0, size.batch, size.keys),
            launches.FULL,
        )
        fields = cache, launches.NOTHING_APPENDED, size, call.scoring, call.dtype
        is_dense = call.k[3] == size.depth and call.v[3] == size.value_depth
        chosen = self.launch if is_dense else self.for_rows_apart
        chosen.decode(device, (call.q, call.out, call.lse, *fields))


def forward_plans(card: Card, problem: Problem) -> Iterator[Plan]:
    size = problem.size
    if problem.mask_dtype or problem.has_dropout or problem.longest:
        return
    if launches.is_countable(size) and _is_faster(card, problem):
        work = launches.Work.of(size, problem.dtype.itemsize, problem.band)
        options = planning.launches(card, work, is_dense=True)
        spare = next(option for option in options if not option.needs_dense_rows)
        for option in options:
            config = FewQueriesLaunch(option, spare if option.needs_dense_rows else option)
            yield Plan("decode", "there are few queries", config)


def _is_faster(card: Card, problem: Problem) -> bool:
    """The general kernels read the keys once for each head, and give each head one block."""
    size = problem.size
    if size.queries > _MOST_QUERIES:
        return False
    group = size.heads // size.kv_heads
    # In fp32 a step has no tensor cores, and so few keys would leave all but two warps idle.
    if problem.dtype.itemsize == 4 and size.keys <= 32 and size.depth > 64:
        return False
    row_tiles = ceil_div(launches.packed_rows(size), launches.TILE_ROWS)
    tiles = size.batch * size.kv_heads * row_tiles
    if row_tiles > 1:
        return size.keys >= 1024 and (2 * row_tiles <= group or 4 * tiles <= card.multiprocessors)
    # Hopper's 16-bit kernel keeps up with memory, given enough long heads that share no keys.
    keeps_up = card.is_hopper and problem.dtype.itemsize == 2 and group == 1
    return not (keeps_up and size.keys > 128 and 2 * tiles > card.multiprocessors)
