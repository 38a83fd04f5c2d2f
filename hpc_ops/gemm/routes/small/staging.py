"""Where a block's share of a tensor lies in shared memory, and how it is copied there.

The tuples fill their namesakes in csrc/gemm/small/small.h. Strides and pitches count bytes.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from hpc_ops.runtime.layout import PACK_BYTES, ceil_div, round_up

# For matrices, rows and columns.
Triple = tuple[int, int, int]
Divisor = tuple[int, int]

_BANKS, _BANK_BYTES = 32, 4
_WAVEFRONT_BYTES = _BANKS * _BANK_BYTES
# The kernel's 32-bit offsets run up to four passes past a share.
_LONGEST_SPAN = 2**27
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
    span: int
    inner_stride: int
    outer_stride: int
    pass_stride: int
    inner_pitch: int
    outer_pitch: int
    pass_pitch: int
    run_bytes: int
    run_chunks: Divisor
    inner_runs: Divisor
    outer_runs: int
    pass_chunks: int
    pitches: Pitches


ABSENT = Staging(0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, (0, 0), (0, 0), 0, 0, Pitches(0, 0, 0, 0))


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


def stagings(
    source: Source, share: Triple, threads: int, offset: int
) -> Iterator[tuple[Staging, int]]:
    """Ways to copy a share, with the bytes that each takes. The longest runs come first."""
    (batch, rows, columns), strides, itemsize, aligned = source
    group_stride = share[0] * strides[0] if share[0] < batch else 0
    part_stride = share[1] * strides[1] if share[1] < rows else 0
    whole = group_stride, part_stride, _span(source.shape, strides) + itemsize
    span = _span(share, strides) + itemsize
    if span > _LONGEST_SPAN:
        return
    aligned = aligned and (group_stride | part_stride) % PACK_BYTES == 0
    dims = sorted(dim for dim in zip(strides, share, range(3), strict=True) if dim[0] and dim[1] > 1)
    runs, wanted = [itemsize], itemsize
    for stride, count, _ in dims:
        run, wanted = runs[-1] + (count - 1) * stride, wanted * count
        if run > 2 * wanted + PACK_BYTES:  # It would be mostly gaps.
            break
        runs.append(run)
    if len(runs) > len(dims):
        room, step = _room(span, itemsize, aligned), threads * PACK_BYTES
        pitches = Pitches(offset, *[s * (n > 1) for s, n in zip(strides, share, strict=True)])
        walk = 0, span + PACK_BYTES, step, 0, 0, step, span, divisor(threads), divisor(1), 1, threads
        yield Staging(*whole, span, *walk, pitches), round_up(room, PACK_BYTES)
    for merged in range(min(len(runs), len(dims)) - 1, max(len(dims) - 2, len(runs) > 1) - 1, -1):
        for padding in _PADDINGS:
            yield _in_runs(whole, span, runs[merged], dims, merged, padding, aligned, itemsize, threads, offset)


def _in_runs(whole, span, run, dims, merged, padding, aligned, itemsize, threads, offset):
    apart = dims[merged:]
    (inner_stride, inner, _), (outer_stride, outer, _) = [(0, 1, 0), *apart][-2:]
    room = _room(run, itemsize, aligned and (inner_stride | outer_stride) % PACK_BYTES == 0)
    chunks = ceil_div(room, PACK_BYTES)
    inner_pitch = room + (inner_stride - room) % PACK_BYTES + padding
    lines = (inner - 1) * inner_pitch + room
    if inner * inner_stride == outer_stride:
        outer_pitch = inner * inner_pitch
    else:
        outer_pitch = lines + (outer_stride - lines) % PACK_BYTES + padding
    pitches = [0, 0, 0]
    for stride, _, dim in dims:
        pitches[dim] = stride
    for (_, _, dim), pitch in zip(apart[::-1], (outer_pitch, inner_pitch), strict=False):
        pitches[dim] = pitch
    size = round_up((outer - 1) * outer_pitch + lines, PACK_BYTES)
    if inner * inner_stride == outer_stride:
        outer_stride, outer_pitch, outer, inner = inner_stride, inner_pitch, inner * outer, 1
    # A pass must keep each thread's place within a chunk.
    least = PACK_BYTES // math.gcd(outer_stride, PACK_BYTES)
    per_pass = min(outer, least * max(threads // (least * inner * chunks), 1))
    staging = Staging(
        *whole,
        span,
        inner_stride,
        outer_stride,
        per_pass * outer_stride,
        inner_pitch,
        outer_pitch,
        per_pass * outer_pitch,
        run,
        divisor(chunks),
        divisor(inner),
        outer,
        per_pass * inner * chunks,
        Pitches(offset, *pitches),
    )
    return staging, size


def _span(shape: Triple, strides: Triple) -> int:
    """From the first element to the last."""
    return (shape[0] - 1) * strides[0] + (shape[1] - 1) * strides[1] + (shape[2] - 1) * strides[2]


def _room(run: int, itemsize: int, aligned: bool) -> int:
    """The least distance between runs at which no two meet in a chunk."""
    return round_up(run, PACK_BYTES) if aligned else run + PACK_BYTES - itemsize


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
