"""Where a block's share of a tensor lies in shared memory, and how it is copied there.

The tuples fill their namesakes in csrc/gemm/small/small.h. Strides and pitches count bytes.
"""

from collections.abc import Iterator
from operator import itemgetter
from typing import NamedTuple

from hpc_ops.runtime.layout import PACK_BYTES, ceil_div, round_up

# For matrices, rows and columns.
Triple = tuple[int, int, int]
Divisor = tuple[int, int]

_BANKS, _BANK_BYTES = 32, 4
_WAVEFRONT_BYTES = _BANKS * _BANK_BYTES
_PADDINGS = 0, PACK_BYTES, 2 * PACK_BYTES


def divisor(value: int) -> Divisor:
    return value, ceil_div(2**31, value)


class Source(NamedTuple):
    """A tensor as a batch of matrices. A dimension of size 1 has stride 0."""

    shape: Triple
    strides: Triple
    itemsize: int
    aligned: bool


class Pitches(NamedTuple):
    offset: int
    matrix: int
    row: int
    column: int

    def at(self, matrix: int, row: int, column: int) -> int:
        return self.offset + matrix * self.matrix + row * self.row + column * self.column


class Staging(NamedTuple):
    group_stride: int
    part_stride: int
    extent: int
    inner_stride: int
    outer_stride: int
    inner_pitch: int
    outer_pitch: int
    run_bytes: int
    run_chunks: Divisor
    inner_runs: Divisor
    chunks: int
    pitches: Pitches


ABSENT = Staging(0, 0, 0, 0, 0, 0, 0, 0, (0, 0), (0, 0), 0, Pitches(0, 0, 0, 0))


class Reads(NamedTuple):
    """One instruction of a warp: the elements at which its lanes start, and their width."""

    places: frozenset[Triple]
    width: int

    def conflicts(self, pitches: Pitches) -> int:
        """How many of the places share the busiest bank."""
        _, matrix, row, column = pitches
        width = max(self.width, _BANK_BYTES)
        words = {(b * matrix + i * row + j * column) // width for b, i, j in self.places}
        banks = [0] * (count := _WAVEFRONT_BYTES // width)
        for word in words:
            banks[word % count] += 1
        return max(banks)


def stagings(source: Source, share: Triple, offset: int) -> Iterator[tuple[Staging, int]]:
    """Ways to copy a share, with the bytes that each takes. The longest runs come first."""
    (batch, rows, columns), strides, itemsize, aligned = source
    extent = (batch - 1) * strides[0] + (rows - 1) * strides[1] + (columns - 1) * strides[2]
    group_stride = share[0] * strides[0] if share[0] < batch else 0
    part_stride = share[1] * strides[1] if share[1] < rows else 0
    dims = [(s, n, dim) for dim, (s, n) in enumerate(zip(strides, share, strict=True)) if s and n > 1]
    dims.sort(key=itemgetter(0))
    spans, wanted = [itemsize], itemsize
    for stride, count, _ in dims:
        span, wanted = spans[-1] + (count - 1) * stride, wanted * count
        if span > 2 * wanted + PACK_BYTES:  # Mostly gaps.
            break
        spans.append(span)
    for merged in range(len(spans) - 1, max(len(dims) - 2, min(len(spans) - 1, 1)) - 1, -1):
        apart = dims[merged:]
        (inner_stride, inner, _), (outer_stride, outer, _) = (*apart, (0, 1, 0), (0, 1, 0))[:2]
        if outer_stride >= 2**32 or inner_stride >= 2**32:
            return
        whole = aligned and (group_stride | part_stride | inner_stride | outer_stride) % PACK_BYTES == 0
        # No two runs may meet in a chunk.
        room = round_up(spans[merged], PACK_BYTES) if whole else spans[merged] + PACK_BYTES - itemsize
        chunks = ceil_div(room, PACK_BYTES)
        for padding in _PADDINGS if apart else (0,):
            inner_pitch = room + (inner_stride - room) % PACK_BYTES + padding
            lines = (inner - 1) * inner_pitch + room
            outer_pitch = lines + (outer_stride - lines) % PACK_BYTES + padding
            pitches = list(strides)
            for (_, _, dim), pitch in zip(apart, (inner_pitch, outer_pitch), strict=False):
                pitches[dim] = pitch
            staging = Staging(
                group_stride,
                part_stride,
                extent + itemsize,
                inner_stride,
                outer_stride,
                inner_pitch,
                outer_pitch,
                spans[merged],
                divisor(chunks),
                divisor(inner),
                chunks * inner * outer,
                Pitches(offset, *(p if n > 1 else 0 for p, n in zip(pitches, share, strict=True))),
            )
            yield staging, round_up((outer - 1) * outer_pitch + lines, PACK_BYTES)


class Results(NamedTuple):
    pitches: Pitches
    run_chunks: Divisor
    padding: int


def result_layouts(share: Triple, itemsize: int, offset: int) -> Iterator[tuple[Results, int]]:
    """Dense, or padded after each matrix or row if that is whole chunks; and the bytes taken."""
    matrices, rows, columns = share
    row = columns * itemsize
    matrix = rows * row
    dense = Results(Pitches(offset, matrix, row, itemsize), divisor(1), 0)
    yield dense, round_up(matrices * matrix + PACK_BYTES, PACK_BYTES)
    for padding in _PADDINGS[1:]:
        if matrices > 1 and matrix % PACK_BYTES == 0:
            pitches = Pitches(offset, matrix + padding, row, itemsize)
            yield Results(pitches, divisor(matrix // PACK_BYTES), padding), matrices * pitches.matrix
        if row % PACK_BYTES == 0:
            pitches = Pitches(offset, rows * (row + padding), row + padding, itemsize)
            yield Results(pitches, divisor(row // PACK_BYTES), padding), matrices * pitches.matrix
