"""Plans for a tensor seen as [outer, length, inner], with one distribution along each `length`."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from hpc_ops.reduction import tiling
from hpc_ops.reduction.tiling import WARP, Tiling, plan_of, split_tiling
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import PACK_BYTES, ceil_div, next_power_of_two, round_up
from hpc_ops.runtime.plans import Plan

ALGORITHMS = ("columns", *tiling.ALGORITHMS)
# kColumnVector and kColumnBatch of csrc/probability/layout.h.
_VECTOR = 4
_BATCH = 8
# The room for any operation's statistic.
_PARTIAL_BYTES = 16
# kMaxTotalBlocks of csrc/probability/cross_entropy.h, and a `Term`.
_SUBTOTALS = 256
_TERM_BYTES = 8
_LINE_BYTES = 128
# Below this, a row has too few whole packs for the row kernels.
_NARROW_BYTES = 64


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


_NO_ROWS = (0,) * len(Tiling._fields)
_NO_COLUMNS = (0,) * len(Columns._fields)


def layout_of(plan: Plan) -> tuple[Any, Any]:
    """`Layout` of csrc/probability/layout.h."""
    return (_NO_ROWS, plan.config) if plan.algorithm == "columns" else (plan.config, _NO_COLUMNS)


def propose_forward(card: Card, outer: int, length: int, inner: int, itemsize: int) -> list[Plan]:
    rows = tiling.register_tilings(card, outer, length, itemsize) if inner == 1 else []
    return _with_columns(rows, card, outer, length, inner, itemsize)


def propose_backward(card: Card, outer: int, length: int, inner: int, itemsize: int) -> list[Plan]:
    """A thread holds two operands, and so at most half the packs that it does in forward."""
    rows = tiling.register_tilings(card, outer, length, itemsize) if inner == 1 else []
    rows = [row for row in rows if row.packs <= 4]
    return _with_columns(rows, card, outer, length, inner, itemsize)


def propose_loss(card: Card, outer: int, length: int, inner: int, itemsize: int) -> list[Plan]:
    terms = (_SUBTOTALS + round_up(outer * inner, 2)) * _TERM_BYTES
    plans = _loss_plans(card, outer, length, inner, itemsize)
    return [plan._replace(workspace_bytes=terms + plan.workspace_bytes) for plan in plans]


def propose_loss_backward(
    card: Card, outer: int, length: int, inner: int, itemsize: int
) -> list[Plan]:
    plans = _loss_plans(card, outer, length, inner, itemsize)
    return [plan._replace(workspace_bytes=0) for plan in plans]


def _loss_plans(card: Card, outer: int, length: int, inner: int, itemsize: int) -> list[Plan]:
    """Neither pass needs a whole row at once, so a long one is split and still read once."""
    rows: list[Tiling] = []
    if inner == 1:
        rows += tiling.on_chip_tilings(card.portable(), outer, length, itemsize, 4, 256, 512)
        rows += [split_tiling(outer, length, itemsize, 4, threads) for threads in (256, 512, 128)]
    return _with_columns(list(dict.fromkeys(rows)), card, outer, length, inner, itemsize)


def _with_columns(
    rows: list[Tiling], card: Card, outer: int, length: int, inner: int, itemsize: int
) -> list[Plan]:
    by_rows = [plan_of(row) for row in rows]
    tilings = dict.fromkeys(_column_tilings(card, outer, length, inner, itemsize))
    by_columns = [_column_plan(columns) for columns in tilings]
    row_bytes = length * itemsize
    if row_bytes < _NARROW_BYTES and row_bytes % PACK_BYTES:
        return by_columns + by_rows
    return by_rows + by_columns


def _column_tilings(
    card: Card, outer: int, length: int, inner: int, itemsize: int
) -> Iterator[Columns]:
    vector = 1 if inner % _VECTOR else _VECTOR
    batches = ceil_div(length, _BATCH)
    for block, line in ((256, 128), (256, 64), (256, 256), (512, 128), (512, 64), (128, 128)):
        side_by_side = min(next_power_of_two(inner // vector), line // (vector * itemsize), WARP)
        down = min(next_power_of_two(batches), block // side_by_side)
        across = block // down
        blocks = ceil_div(outer * inner // vector, across)
        # Each part merges the statistics of all of them, which should take it one batch at most.
        most_parts = min(ceil_div(batches, down), down * _BATCH)
        for wanted in (4 * card.multiprocessors // blocks, 1, most_parts):
            span = ceil_div(batches, down * max(min(wanted, most_parts), 1)) * down * _BATCH
            yield Columns(outer, length, inner, vector, across, down, ceil_div(length, span), span)


def _column_plan(columns: Columns) -> Plan:
    reason = f"{columns.parts * columns.down} threads walk down each column"
    partials = columns.outer * columns.inner * columns.parts * (columns.parts > 1)
    return Plan("columns", reason, columns, partials * _PARTIAL_BYTES)
