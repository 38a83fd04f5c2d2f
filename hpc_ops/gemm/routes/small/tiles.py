"""The kernel's kinds of tile, and how each reads and writes shared memory."""

from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

from hpc_ops.gemm.problem import Problem
from hpc_ops.gemm.routes.small.staging import Reads, Source
from hpc_ops.runtime.layout import PACK_BYTES, round_up

WARP = 32
_VECTOR = 4


class Read(IntEnum):
    ELEMENTS = 0
    ALONG_K = 1
    ACROSS_K = 2


class Tile(NamedTuple):
    code: int
    m: int
    n: int
    # Those that share one tile.
    threads: int
    registers: int
    # What a warp spends, in about instructions: on a tile's two ends, on a step along K, and on
    # top of that if it reads both factors by elements.
    ends: float
    step: float
    by_elements: float

    def __str__(self) -> str:
        return f"{self.m}x{self.n}"

    def vector_bytes(self, itemsize: int) -> int:
        return PACK_BYTES if self.threads == WARP else _VECTOR * itemsize


# In the order of `Tile` in csrc/gemm/small/small.h.
TILES = (
    Tile(0, 1, 1, 1, 32, 49, 3.9, 0),
    Tile(1, 2, 2, 1, 48, 55, 10, 0),
    Tile(2, 4, 4, 1, 64, 72, 11.3, 7),
    Tile(3, 8, 4, 1, 96, 166, 15.7, 8),
    Tile(4, 16, 16, WARP, 40, 104, 24.6, 22),
    Tile(5, 32, 32, WARP, 80, 164, 49.5, 55),
)
_FP32_TILES, _HALF_TILES = TILES[:4], (*TILES[:3], *TILES[4:])


def tiles_for(problem: Problem) -> list[Tile]:
    """Those that are compiled for the dtype, and neither mostly empty nor far too small."""
    _, m, n, _ = problem.size
    return [
        tile
        for tile in (_FP32_TILES if problem.dtype.itemsize == 4 else _HALF_TILES)
        if round_up(m, tile.m) * round_up(n, tile.n) <= (4 if tile.threads == 1 else 16) * m * n
        and (tile.n >= _VECTOR or min(m, n) <= 40 * tile.n)
    ]


def reads_of(tile: Tile, x: Source, weight: Source) -> tuple[Read, Read]:
    reads = _widest_read(tile, x), _widest_read(tile, weight)
    if tile.threads == 1 and (tile.n < _VECTOR or Read.ELEMENTS in reads):
        return Read.ELEMENTS, Read.ELEMENTS
    return reads


def _widest_read(tile: Tile, factor: Source) -> Read:
    matrix, row, column = factor.strides
    width = tile.vector_bytes(factor.itemsize)
    if factor.aligned and column == factor.itemsize and (matrix | row) % width == 0:
        return Read.ALONG_K
    if factor.aligned and row == factor.itemsize and (matrix | column) % width == 0:
        return Read.ACROSS_K
    return Read.ELEMENTS


class Accesses(NamedTuple):
    x: Reads
    weight: Reads
    out: Reads


@lru_cache(1024)
def accesses(
    tile: Tile,
    tiles: tuple[int, int, int],
    reads: tuple[Read, Read],
    itemsize: int,
    out_width: int,
) -> Accesses:
    """The first access of the first warp to each tensor. The others conflict much as it does."""
    vector = tile.vector_bytes(itemsize)
    if tile.threads == WARP:
        pairs = frozenset((0, lane // 4, lane % 4 * 2) for lane in range(WARP))
        by_read = (
            Reads(pairs, itemsize),
            Reads(frozenset((0, line, 0) for line in range(8)), vector),
            Reads(frozenset((0, 0, line) for line in range(8)), vector),
        )
        return Accesses(by_read[reads[0]], by_read[reads[1]], Reads(pairs, out_width))
    matrices, down, across = tiles
    row_step = tile.m if reads[0] is Read.ACROSS_K else 1
    column_step = tile.n if reads[1] is Read.ACROSS_K else 1
    places = [
        (lane // (down * across), lane // across % down * row_step, lane % across * column_step)
        for lane in range(min(WARP, matrices * down * across))
    ]
    width = itemsize if reads[0] is Read.ELEMENTS else vector
    return Accesses(
        Reads(frozenset((matrix, row, 0) for matrix, row, _ in places), width),
        Reads(frozenset((matrix, column, 0) for matrix, _, column in places), width),
        Reads(frozenset(places), out_width),
    )


def reads_per_tile(tile: Tile, side: int, depth: int, access: Reads, itemsize: int) -> int:
    """How many such accesses a warp makes to a factor, of which a tile has `side` rows."""
    lanes = len(access.places) if tile.threads == WARP else 1
    return side * depth * itemsize // (lanes * access.width)
