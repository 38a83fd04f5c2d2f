"""Where a matrix's entries are, in the form that the ops take."""

from typing import NamedTuple

import torch
from torch import Tensor

from hpc_ops.runtime.layout import round_up

# `kCutSteps` of csrc/sparse/unstructured/products.h.
CUT_STEPS = 256
# Rows, columns and entries are counted in 32 bits, with room for a tile.
MAX_COUNT = 2**31 - 2**12

SCHEMA = (
    "Tensor starts, Tensor columns, Tensor? cuts, "
    "Tensor? column_starts, Tensor? rows, Tensor? column_cuts, Tensor? order, "
    "Tensor? sorted_columns, Tensor? sorted_places"
)


class Pattern(NamedTuple):
    """Compressed rows. Only a prepared pattern has the rest."""

    starts: Tensor
    columns: Tensor
    cuts: Tensor | None = None
    # The same for the transpose, and where its entries' values are.
    column_starts: Tensor | None = None
    rows: Tensor | None = None
    column_cuts: Tensor | None = None
    order: Tensor | None = None
    # `SortedTiles`, where they speed up a product with a vector.
    sorted_columns: Tensor | None = None
    sorted_places: Tensor | None = None


def starts_of(sorted_indices: Tensor, count: int) -> Tensor:
    every = torch.arange(count + 1, device=sorted_indices.device, dtype=sorted_indices.dtype)
    return torch.searchsorted(sorted_indices.contiguous(), every)


def spread(starts: Tensor, entries: int) -> Tensor:
    """The row of each entry."""
    every = torch.arange(entries, device=starts.device, dtype=starts.dtype)
    return torch.searchsorted(starts[1:-1].contiguous(), every, right=True)


def cuts_of(starts: Tensor, entries: int) -> Tensor:
    """What the kernel would otherwise find on each call, to share out the work."""
    rows, device = len(starts) - 1, starts.device
    steps = torch.arange(0, round_up(rows + entries, CUT_STEPS) + 1, CUT_STEPS, device=device)
    return torch.searchsorted(torch.arange(rows, device=device) + starts[1:], steps, out_int32=True)


def with_transpose(starts: Tensor, rows: Tensor, columns: Tensor, width: int) -> Pattern:
    """`rows` has the row of each entry. The indices get 32 bits."""
    entries = len(columns)
    columns = columns.to(torch.int32, copy=True)
    by_column, order = columns.sort(stable=True)
    column_starts = starts_of(by_column, width)
    return Pattern(
        starts.to(torch.int32, copy=True),
        columns,
        cuts_of(starts, entries),
        column_starts.int(),
        rows.int()[order],
        cuts_of(column_starts, entries),
        order.int(),
    )
