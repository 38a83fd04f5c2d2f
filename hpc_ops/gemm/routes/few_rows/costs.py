"""Models of the thin kernels' times in microseconds, fitted to 850 random shapes on an H100."""

from hpc_ops.gemm.operands import Layout
from hpc_ops.gemm.problem import Size
from hpc_ops.gemm.routes.concurrency import overlapped
from hpc_ops.gemm.routes.few_rows.cuts import Cut
from hpc_ops.gemm.routes.few_rows.views import Strides
from hpc_ops.runtime.layout import ceil_div

_MEMORY_BYTES_PER_US = 3_050_000
_SQUARE = 64


def streamed_time(
    size: Size, cut: Cut, blocks: int, resident: int, large: Layout, thin: Layout, is_fp32_out: bool
) -> float:
    tokens, rows = sorted(size[1:3])
    # The rows that a step brings of each factor.
    tall = min(cut.tile_rows, rows) if large.row_major else cut.tile_rows
    wide = min(cut.tile_tokens, tokens) if thin.row_major else max(cut.tile_tokens, _SQUARE)
    straddles = _straddling(large)
    intake = 1.42e-3 * tall * (1 + 0.435 * straddles) + 4.31e-4 * wide * (1 + 4.43 * _straddling(thin))
    # The copy engine is slow to fill in the rows that a column-major matrix lacks.
    intake += 0.0821 * (not thin.row_major) * max(1 - tokens / _SQUARE, 0)
    intake += 0.016 * (not large.row_major and rows % cut.tile_rows > 0)
    steps = ceil_div(size.k, 64 * cut.cluster * cut.parts)
    waves, area = ceil_div(blocks, resident), cut.tile_rows * cut.tile_tokens
    tensor_cores = 9.41e-4 * ceil_div(cut.tile_rows, 64) * cut.tile_tokens
    step = overlapped(4.25, 0.026 + intake, tensor_cores)
    tile_end = 7.14e-5 * area * (1 + 1.53 * (size.n % 4 > 0) + 0.201 * is_fp32_out + 0.228 * cut.swapped)
    loop = waves * steps * step + (waves - 1) * (0.228 + 1.2 * tile_end)
    memory = _memory_time(size, 2) * (0.689 + 0.0437 * straddles + 0.0149 * (not large.row_major))
    memory += 0.931 * is_fp32_out * 2 * size.batch * size.m * size.n / _MEMORY_BYTES_PER_US
    # Rows that several blocks read hold up their loads, the large factor's most.
    reads = blocks * steps * (tall + wide) * 64 / (size.batch * (size.m + size.n) * size.k)
    token_tiles = ceil_div(tokens, cut.tile_tokens)
    memory *= 1 + 0.0497 * max(reads - 1, 0) + 0.103 * min(token_tiles - 1, 2)
    # Short stages keep too few bytes on their way.
    memory *= 1 + 0.0861 * max(1.05e4 / (blocks * cut.tile_rows) - 1, 0) ** 0.5
    exchange = (cut.cluster > 1) * (0.0637 + 0.0474 * cut.cluster + 7.05e-5 * area)
    ends = 1.99 + tile_end + exchange + _start_time(size, blocks) + _parts_time(size, cut)
    return ends + overlapped(1.82, loop, memory)


def _straddling(layout: Layout) -> float:
    """How far a factor's lines are from starting on cache lines, or at least on sectors."""
    return 1 if layout.stride % 16 else 0.393 if layout.stride % _SQUARE else 0


def vector_time(
    size: Size, cut: Cut, blocks: int, warps: int, trips: int, large: Strides, thin: Strides, multiprocessors: int
) -> float:
    """For 16-bit factors. `trips` is the steps of one warp."""
    crowd = ceil_div(blocks, multiprocessors) * warps
    k_major, tokens = large.column == 1, min(size.m, size.n, cut.tile_tokens)
    is_shifted = (large.row if k_major else large.column) % 8 > 0
    weight = 1 + 0.268 * cut.tile_tokens + 0.0289 * tokens + 0.575 * (not k_major) + 0.205 * is_shifted
    weight += 0.0634 * tokens * (thin.column != 1)
    latency = trips * (0.55 + 0.209 * _coldness(size, 2) + 0.0265 * is_shifted) * max(1, crowd / 16)
    issue = crowd * weight * (5.07e-3 * trips + 0.0172)
    exchange = (cut.cluster > 1) * (0.221 + 0.0388 * cut.cluster)
    ends = 1.34 + 1.03e-4 * cut.tile_rows * cut.tile_tokens + 2.09e-3 * warps
    memory = (0.46 + 0.0376 * is_shifted + 0.0221 * (not k_major)) * _memory_time(size, 2)
    work = overlapped(1.35, latency + issue, memory)
    return ends + work + exchange + _start_time(size, blocks) + _parts_time(size, cut)


def fp32_vector_time(
    size: Size,
    cut: Cut,
    blocks: int,
    warps: int,
    trips: int,
    depth_lanes: int,
    lines: int,
    multiprocessors: int,
) -> float:
    """`lines` is how many cache lines one load of a warp touches."""
    crowd = ceil_div(blocks, multiprocessors) * warps
    latency = trips * (0.473 + 0.255 * _coldness(size, 4)) * max(1, crowd / 16)
    issue = crowd * (trips * (3.93e-3 + 3.29e-3 * cut.tile_tokens + 4.14e-3 * lines) + 0.083)
    shuffles = 0.0131 * cut.tile_tokens * depth_lanes.bit_length()
    exchange = (cut.cluster > 1) * (0.264 + 0.0246 * cut.cluster)
    ends = 1.48 + 4.69e-5 * cut.tile_rows * cut.tile_tokens + 6.04e-3 * warps + shuffles
    work = overlapped(2.37, latency + issue, (0.877 + 0.0178 * lines) * _memory_time(size, 4))
    return ends + work + exchange + _start_time(size, blocks) + _parts_time(size, cut)


def dots_time(
    size: Size, lanes: int, threads: int, lines: float, itemsize: int, multiprocessors: int
) -> float:
    """`lines` is how many cache lines one load of a warp touches, in both factors together."""
    blocks = ceil_div(size.batch * size.m * size.n, threads // lanes)
    crowd, loads = ceil_div(blocks, multiprocessors) * threads / 32, ceil_div(size.k, lanes)
    trip = 0.281 + 0.127 * _coldness(size, itemsize)
    latency = trip * ceil_div(loads, 8) * max(1, crowd / 17.3) + 0.294 * (loads > 2) + 0.252 * (itemsize == 2) + 6.71e-3 * lines
    issue = crowd * (8.73e-3 + loads * (1.34e-3 + 2.02e-4 * lines)) + 1.64e-3 * blocks
    ends = 0.905 + 0.0335 * lanes.bit_length() + 0.0117 * (lanes > 32)
    memory = 0.437 * _memory_time(size, itemsize)
    return ends + overlapped(4.28, latency + issue, memory) + _start_time(size, 0)


def _coldness(size: Size, itemsize: int) -> float:
    """Small factors are likely to be in L2."""
    return min(itemsize * size.batch * (size.m + size.n) * size.k / 2.33e6, 1)


def _start_time(size: Size, blocks: int) -> float:
    return 0.208 * min(size.batch * (size.m + size.n) * size.k / 1.11e5, 1) + 6.38e-4 * blocks


def _parts_time(size: Size, cut: Cut) -> float:
    return (cut.parts > 1) * (2.88 + 1.01e-6 * cut.partial_sums(size))


def _memory_time(size: Size, itemsize: int) -> float:
    batch, m, n, k = size
    return itemsize * batch * (m * k + n * k + m * n) / _MEMORY_BYTES_PER_US
