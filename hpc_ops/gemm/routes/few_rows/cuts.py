"""How a thin product is cut into the pieces that blocks take."""

from typing import NamedTuple

import torch
from torch import Tensor

from hpc_ops.gemm.problem import Size
from hpc_ops.runtime.layout import ceil_div, round_up

_QUAD = 4


class Cut(NamedTuple):
    """Fills a `Cut` of csrc/gemm/thin/params.h, which says what each field means."""

    swapped: bool
    tile_rows: int
    tile_tokens: int
    cluster: int
    parts: int
    bulk: bool = False

    def __str__(self) -> str:
        rows, tokens = self.tile_rows, self.tile_tokens
        tile = f"{rows}x{tokens}t" if self.swapped else f"{tokens}tx{rows}"
        return f"{tile}/split{self.cluster}x{self.parts}"

    @property
    def tile_bytes(self) -> int:
        """As `TileLayout` in csrc/gemm/thin/staged_tile.cuh lays it out."""
        lines, columns = self.tile_tokens, self.tile_rows
        if self.swapped:
            lines, columns = columns, lines
        return 4 * lines * (round_up(columns, 8) + _QUAD)

    def tiles(self, size: Size) -> int:
        rows, tokens = sides(size, self.swapped)
        return size.batch * ceil_div(rows, self.tile_rows) * ceil_div(tokens, self.tile_tokens)

    def partial_sums(self, size: Size) -> int:
        return self.parts * size.batch * size.m * round_up(size.n, _QUAD) * (self.parts > 1)

    def partials(self, size: Size, beside: Tensor) -> Tensor | None:
        if self.parts == 1:
            return None
        return beside.new_empty(self.partial_sums(size), dtype=torch.float32)


def sides(size: Size, swapped: bool) -> tuple[int, int]:
    """The large factor's rows, and the tokens."""
    return (size.m, size.n) if swapped else (size.n, size.m)
