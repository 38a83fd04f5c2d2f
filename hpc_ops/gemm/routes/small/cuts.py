"""The ways to cut a batch into shares, and a model of their time, fitted on an H100."""

from collections.abc import Iterator
from typing import NamedTuple

from hpc_ops.gemm.problem import Problem
from hpc_ops.gemm.routes.small.staging import Sources
from hpc_ops.gemm.routes.small.tiles import WARP, Read, Tile, reads_of, tiles_for
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import PACK_BYTES, ceil_div

_THREADS = 32, 64, 96, 128, 256
# A thread takes several tiles only up to so many bytes: long blocks leave a long tail.
_THREAD_BYTES = 128

_REGISTERS, _MOST_THREADS, _MOST_BLOCKS = 65536, 2048, 32
_RESERVED_SHARED_BYTES = 1024
_BYTES_PER_US = 3.27e6


class Cut(NamedTuple):
    """A block takes `matrices` whole matrices, or else `rows` rows of one."""

    tile: Tile
    reads: tuple[Read, Read]
    matrices: int
    rows: int
    threads: int
    tiles: int
    # Of the factors and the results.
    share_bytes: int


def cuts(card: Card, problem: Problem, sources: Sources) -> Iterator[Cut]:
    batch, m, n, k = problem.size
    itemsize, out_size = problem.dtype.itemsize, problem.out_dtype.itemsize
    row_bytes = k * itemsize + n * out_size * (2 if sources.residual else 1)
    weight_bytes = n * k * itemsize
    for tile in tiles_for(problem):
        reads = reads_of(tile, sources.x, sources.weight)
        down, across = ceil_div(m, tile.m), ceil_div(n, tile.n)
        strip_threads = across * tile.threads
        thread_bytes = (m * row_bytes + weight_bytes) / (down * strip_threads)
        is_scarce = batch * down * strip_threads < card.multiprocessors * _THREADS[-1]
        passes = (
            0.5 if is_scarce else 1 << max(int(_THREAD_BYTES / thread_bytes).bit_length() - 1, 0)
        )
        for threads in _THREADS:
            least = int(threads == _THREADS[-1])
            for strips in {max(int(p * threads) // strip_threads, least) for p in (1, passes)} - {
                0
            }:
                if strips >= down:
                    matrices, strips, rows = min(strips // down, batch), down, m
                else:
                    matrices, strips = 1, ceil_div(down, ceil_div(down, strips))
                    rows = strips * tile.m
                size = matrices * (rows * row_bytes + weight_bytes)
                yield Cut(tile, reads, matrices, rows, threads, matrices * strips * across, size)


def memory_time(problem: Problem, sources: Sources) -> float:
    batch, m, n, _ = problem.size
    read = sum(source.stored_bytes for source in sources if source)
    return (read + batch * m * n * problem.out_dtype.itemsize) / _BYTES_PER_US


def likely_time(
    card: Card, problem: Problem, memory: float, cut: Cut, shared_bytes: int, wavefronts: float
) -> float:
    """`wavefronts` are the cycles for which one block keeps shared memory busy."""
    batch, m, _, k = problem.size
    tile, reads, matrices, rows, threads, tiles, share_bytes = cut
    step = tile.step + tile.by_elements * reads.count(Read.ELEMENTS) / 2
    if tile.threads == WARP:
        loop = step * ceil_div(k, 16)
    else:
        loop = step * k * (1.39 if problem.dtype.itemsize == 2 else 1)
    chunks = share_bytes / PACK_BYTES
    passes = ceil_div(tiles * tile.threads, threads)
    instructions = 119 + 14.7 * chunks / threads + passes * (tile.ends + loop)
    life = 0.079 + 4e-4 * instructions

    blocks = ceil_div(ceil_div(batch, matrices) * ceil_div(m, rows), card.multiprocessors)
    resident = min(
        _MOST_BLOCKS,
        min(_REGISTERS // tile.registers, _MOST_THREADS) // threads,
        (card.shared_bytes + _RESERVED_SHARED_BYTES) // (shared_bytes + _RESERVED_SHARED_BYTES),
    )
    issue = 2.67e-4 * blocks * instructions * threads / WARP
    banks = 5.41e-4 * blocks * wavefronts
    waves = max(blocks / max(resident, 1), 1) * life
    busiest: float = (memory**3 + issue**3 + banks**3 + waves**3) ** (1 / 3)
    return 1.34 + 2.97 * life + 4.4e-5 * chunks + 5.7e-4 * blocks + busiest


def lost_overlap(tile: Tile, shared_bytes: int) -> float:
    """A factor on the likely time: a few large blocks hide little of their fp32 arithmetic."""
    return 1 if tile.threads == WARP else 1 + max(shared_bytes - 12e3, 0) / 180e3
