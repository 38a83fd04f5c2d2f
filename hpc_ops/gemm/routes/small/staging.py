"""Where a block's share of a tensor lies in shared memory, and how it is copied there.

The tuples fill their namesakes in csrc/gemm/small/small.h. Strides and pitches count bytes.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hpc_ops.runtime.layout import PACK_BYTES, ceil_div, round_up

# For matrices, rows and columns.
Triple = tuple[int, int, int]
Divisor = tuple[int, int]

_BANKS, _BANK_BYTES = 32, 4
WAVEFRONT_BYTES = _BANKS * _BANK_BYTES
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

    @property
    def stored_bytes(self) -> int:
        pairs = zip(self.shape, self.strides, strict=True)
        return self.itemsize * math.prod(size for size, stride in pairs if stride)


class Sources(NamedTuple):
    x: Source
    weight: Source
    bias: Source | None
    residual: Source | None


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
        banks = [0] * (count := WAVEFRONT_BYTES // width)
        for word in words:
            banks[word % count] += 1
        return max(banks)


class _Dim(NamedTuple):
    stride: int
    size: int
    position: int


def stagings(
    source: Source, share: Triple, threads: int, offset: int
) -> Iterator[tuple[Staging, int]]:
    """Ways to copy a share, with the bytes that each takes. The longest runs come first."""
    shape, strides, itemsize, aligned = source
    span = _span(share, strides) + itemsize
    if span > _LONGEST_SPAN:
        return
    group_stride, part_stride = (share[i] * strides[i] * (share[i] < shape[i]) for i in (0, 1))
    bounds = group_stride, part_stride, _span(shape, strides) + itemsize, span
    aligned = aligned and (group_stride | part_stride) % PACK_BYTES == 0
    dims = sorted(_Dim(strides[i], share[i], i) for i in range(3) if strides[i] and share[i] > 1)
    # The length of a run that takes in none of the dimensions, the first, the first two...
    runs, wanted = [itemsize], itemsize
    for stride, size, _ in dims:
        run, wanted = runs[-1] + (size - 1) * stride, wanted * size
        if run > 2 * wanted + PACK_BYTES:  # It would be mostly gaps.
            break
        runs.append(run)
    if len(runs) > len(dims):
        step, chunks = threads * PACK_BYTES, (divisor(threads), divisor(1), 1, threads)
        walk = 0, span + PACK_BYTES, step, 0, 0, step, span
        size = round_up(_room(span, itemsize, aligned), PACK_BYTES)
        yield Staging(*bounds, *walk, *chunks, _pitches(offset, dims, ())), size
    fewest = max(len(dims) - 2, len(runs) > 1)
    for merged in range(min(len(runs), len(dims)) - 1, fewest - 1, -1):
        apart = dims[merged:]
        on_chunks = aligned and all(dim.stride % PACK_BYTES == 0 for dim in apart)
        room = _room(runs[merged], itemsize, on_chunks)
        for padding in _PADDINGS:
            spread, size = _spread(apart, room, padding)
            walk, chunks = _passes(apart, spread, runs[merged], room, threads)
            yield Staging(*bounds, *walk, *chunks, _pitches(offset, dims, spread)), size


def _spread(apart: list[_Dim], room: int, padding: int) -> tuple[list[int], int]:
    """The pitches of the dimensions between runs, and the bytes that all the runs then take."""
    pitches: list[int] = []
    for dim in apart:
        if pitches and _continues(*apart):
            pitches.append(apart[0].size * pitches[0])
        else:
            pitches.append(room + (dim.stride - room) % PACK_BYTES + padding)
        room += (dim.size - 1) * pitches[-1]
    return pitches, round_up(room, PACK_BYTES)


def _continues(inner: _Dim, outer: _Dim) -> bool:
    return inner.size * inner.stride == outer.stride


def _passes(
    apart: list[_Dim], pitches: list[int], run: int, room: int, threads: int
) -> tuple[tuple[int, int, int, int, int, int, int], tuple[Divisor, Divisor, int, int]]:
    """The fields of a `Staging` from `inner_stride` to `run_bytes`, and those up to `pitches`."""
    if len(apart) == 2 and not _continues(*apart):
        (inner_stride, inner, _), (outer_stride, outer, _) = apart
        inner_pitch, outer_pitch = pitches
    else:
        inner_stride, inner, inner_pitch = 0, 1, 0
        outer_stride, outer_pitch = apart[0].stride, pitches[0]
        outer = math.prod(dim.size for dim in apart)
    chunks = ceil_div(room, PACK_BYTES)
    # A pass must keep each thread's place within a chunk.
    least = PACK_BYTES // math.gcd(outer_stride, PACK_BYTES)
    count = min(outer, least * max(threads // (least * inner * chunks), 1))
    strides = inner_stride, outer_stride, count * outer_stride
    walk = *strides, inner_pitch, outer_pitch, count * outer_pitch, run
    return walk, (divisor(chunks), divisor(inner), outer, count * inner * chunks)


def _pitches(offset: int, dims: list[_Dim], spread: Sequence[int]) -> Pitches:
    """The last dimensions take the pitches in `spread`, and the others keep their strides."""
    pitches, kept = [0, 0, 0], len(dims) - len(spread)
    for i, dim in enumerate(dims):
        pitches[dim.position] = dim.stride if i < kept else spread[i - kept]
    return Pitches(offset, *pitches)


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
            yield (
                Results(pitches, divisor(matrix // PACK_BYTES), padding),
                matrices * pitches.matrix,
            )
        if row % PACK_BYTES == 0:
            pitches = Pitches(offset, rows * (row + padding), row + padding, itemsize)
            yield Results(pitches, divisor(row // PACK_BYTES), padding), matrices * pitches.matrix
