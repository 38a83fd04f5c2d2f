"""Sorts each tile's columns, so that a product with a vector asks L2 for fewer lines of it."""

import torch
from torch import Tensor

from hpc_ops.sparse.unstructured.pattern import CUT_STEPS, Pattern, starts_of

# The most of which a multiprocessor holds three. A thread's run is odd, which spares conflicts.
TILE_CUTS = 62
# Fewer would leave multiprocessors without a tile.
_LEAST_ENTRIES = 2**22
_WARP = _LINE_VALUES = 32
# With fewer requests for each entry, it is the stream of entries that takes the time.
_LEAST_REQUESTS = 0.5
_LEAST_SAVING = 0.1


def with_sorted_tiles(pattern: Pattern, rows: Tensor, width: int) -> Pattern:
    """`rows` has the row of each entry."""
    columns = pattern.columns
    if len(columns) < _LEAST_ENTRIES or (before := _requests(columns)) < _LEAST_REQUESTS:
        return pattern
    tiles = (torch.arange(len(columns), device=rows.device) + rows) // (TILE_CUTS * CUT_STEPS)
    order = (tiles * width + columns).argsort(stable=True)
    in_order = columns[order]
    if _requests(in_order) > before * (1 - _LEAST_SAVING):
        return pattern
    places = order - starts_of(tiles, int(tiles[-1]))[tiles]
    return pattern._replace(sorted_columns=in_order, sorted_places=places.short())


def _requests(columns: Tensor) -> float:
    """The distinct lines that a warp reads, for each entry, in a sample of the warps."""
    warps = columns[: len(columns) // _WARP * _WARP].view(-1, _WARP)[::61]
    lines = (warps // _LINE_VALUES).sort().values
    return float((lines.diff() != 0).sum() + len(lines)) / lines.numel()
