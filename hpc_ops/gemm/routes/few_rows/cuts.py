"""How a thin product is cut into the pieces that blocks take."""

from typing import NamedTuple

import torch
from torch import Tensor

from hpc_ops.gemm.problem import Size
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import ceil_div, round_up

_QUAD = 4
# The kernels index the partial sums in 32 bits.
_MOST_PARTIAL_SUMS = 2**26


class Cut(NamedTuple):
    """Fills a `Cut` of csrc/gemm/thin/params.h, which says what each field means."""

    swapped: bool
    tile_rows: int
    tile_tokens: int
    cluster: int
    parts: int

    def __str__(self) -> str:
        rows, tokens = self.tile_rows, self.tile_tokens
        tile = f"{rows}x{tokens}t" if self.swapped else f"{tokens}tx{rows}"
        return f"{tile}/split{self.cluster}x{self.parts}"

    def staging_bytes(self) -> tuple[int, int]:
        """A tile's and an inbox's, by `TileLayout` in csrc/gemm/thin/staged_tile.cuh."""
        lines, columns = self.tile_tokens, self.tile_rows
        if self.swapped:
            lines, columns = columns, lines
        line_bytes = 4 * (round_up(columns, 8) + _QUAD)
        return lines * line_bytes, (self.cluster - 1) * ceil_div(lines, self.cluster) * line_bytes

    def is_possible(self, size: Size) -> bool:
        return self.parts == 1 or self.partial_sums(size) < _MOST_PARTIAL_SUMS

    def partial_sums(self, size: Size) -> int:
        return self.parts * size.batch * size.m * round_up(size.n, _QUAD) * (self.parts > 1)

    def partials(self, size: Size, beside: Tensor) -> Tensor | None:
        if self.parts == 1:
            return None
        return beside.new_empty(self.partial_sums(size), dtype=torch.float32)


def sides(size: Size) -> tuple[bool, int, int]:
    """Whether the cut is swapped, the large factor's rows, and the tokens."""
    return (True, size.m, size.n) if size.n < size.m else (False, size.n, size.m)


def resident_clusters(card: Card, size: int) -> int:
    """For any size up to the card's largest, when a block fills a multiprocessor."""
    if size in card.cluster_sizes:
        return card.clusters(size)
    # Each two clusters of 8 are a GPC, with 16 multiprocessors or more.
    return max(card.clusters(8) // 2 * (16 // size), card.clusters(8))
