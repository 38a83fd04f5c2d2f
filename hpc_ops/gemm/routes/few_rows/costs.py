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
    intake = 9.43e-4 * tall * (1 + 1.15 * straddles) + 9.43e-4 * wide * (1 + 0.8 * _straddling(thin))
    # The copy engine is slow to fill in the rows that a column-major matrix lacks.
    intake += 0.08 * (not thin.row_major) * max(1 - tokens / _SQUARE, 0)
    intake += 0.05 * (not large.row_major and rows % cut.tile_rows > 0)
    steps = ceil_div(size.k, 64 * cut.cluster * cut.parts)
    waves, area = ceil_div(blocks, resident), cut.tile_rows * cut.tile_tokens
    tensor_cores = 6.78e-4 * ceil_div(cut.tile_rows, 64) * cut.tile_tokens
    step = overlapped(4.0, 6.37e-3 + intake, tensor_cores)
    tile_end = 1.04e-4 * area * (1 + 0.961 * (size.n % 4 > 0) + 0.2 * is_fp32_out + 0.1 * cut.swapped)
    loop = waves * steps * step + (waves - 1) * (0.517 + 0.644 * tile_end)
    memory = _memory_time(size, 2) * (0.941 + 0.117 * straddles + 0.02 * (not large.row_major))
    memory += 1.0 * is_fp32_out * 2 * size.batch * size.m * size.n / _MEMORY_BYTES_PER_US
    # Rows that several blocks read hold up their loads, the large factor's most.
    reads = blocks * steps * (tall + wide) * 64 / (size.batch * (size.m + size.n) * size.k)
    token_tiles = ceil_div(tokens, cut.tile_tokens)
    memory *= 1 + 0.0343 * max(reads - 1, 0) + 0.04 * min(token_tiles - 1, 2)
    # Short stages keep too few bytes on their way.
    memory *= 1 + 0.0419 * max(8192.0 / (blocks * cut.tile_rows) - 1, 0) ** 0.5
    exchange = (cut.cluster > 1) * (0.0443 + 0.0406 * cut.cluster + 1.21e-4 * area)
    ends = 1.85 + tile_end + exchange + _start_time(size, blocks) + _parts_time(size, cut)
    return ends + overlapped(4.0, loop, memory)


def _straddling(layout: Layout) -> float:
    """How far a factor's lines are from starting on cache lines, or at least on sectors."""
    return 1 if layout.stride % 16 else 0.6 if layout.stride % _SQUARE else 0


def vector_time(
    size: Size, cut: Cut, blocks: int, warps: int, trips: int, large: Strides, thin: Strides, multiprocessors: int
) -> float:
    """For 16-bit factors. `trips` is the steps of one warp."""
    crowd = ceil_div(blocks, multiprocessors) * warps
    k_major, tokens = large.column == 1, min(size.m, size.n, cut.tile_tokens)
    is_shifted = (large.row if k_major else large.column) % 8 > 0
    weight = 1 + 0.1 * cut.tile_tokens + 0.05 * tokens + 1.81 * (not k_major) + 0.3 * is_shifted
    weight += 0.03 * tokens * (thin.column != 1)
    latency = trips * (0.6 + 0.15 * _coldness(size, 2) + 0.05 * is_shifted) * max(1, crowd / 16)
    issue = crowd * weight * (7.23e-3 * trips + 0.0332)
    exchange = (cut.cluster > 1) * (0.099 + 0.0168 * cut.cluster)
    ends = 1.02 + 6.53e-5 * cut.tile_rows * cut.tile_tokens + 1.71e-3 * warps
    memory = (1.1 + 0.1 * is_shifted + 0.1 * (not k_major)) * _memory_time(size, 2)
    work = overlapped(3.0, latency + issue, memory)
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
    latency = trips * (0.4 + 0.15 * _coldness(size, 4)) * max(1, crowd / 16)
    issue = crowd * (trips * (4.83e-3 + 4.86e-3 * cut.tile_tokens + 4.19e-3 * lines) + 0.129)
    shuffles = 0.0154 * cut.tile_tokens * depth_lanes.bit_length()
    exchange = (cut.cluster > 1) * (0.121 + 0.0138 * cut.cluster)
    ends = 0.931 + 3.95e-5 * cut.tile_rows * cut.tile_tokens + 6.25e-3 * warps + shuffles
    work = overlapped(3.0, latency + issue, (1.15 + 0.01 * lines) * _memory_time(size, 4))
    return ends + work + exchange + _start_time(size, blocks) + _parts_time(size, cut)


def dots_time(
    size: Size, lanes: int, threads: int, lines: float, itemsize: int, multiprocessors: int
) -> float:
    """`lines` is how many cache lines one load of a warp touches, in both factors together."""
    blocks = ceil_div(size.batch * size.m * size.n, threads // lanes)
    crowd, loads = ceil_div(blocks, multiprocessors) * threads / 32, ceil_div(size.k, lanes)
    trip = 0.15 + 0.1 * _coldness(size, itemsize)
    latency = trip * ceil_div(loads, 8) * max(1, crowd / 40.0) + 0.207 * (loads > 2) + 0.1 * (itemsize == 2) + 4e-3 * lines
    issue = crowd * (8.44e-3 + loads * (2.21e-3 + 1.25e-4 * lines)) + 1.00e-3 * blocks
    ends = 1.3 + 0.0432 * lanes.bit_length() + 0.0154 * (lanes > 32)
    memory = 1.1 * _memory_time(size, itemsize)
    return ends + overlapped(3.0, latency + issue, memory) + _start_time(size, 0)


def _coldness(size: Size, itemsize: int) -> float:
    """Small factors are likely to be in L2."""
    return min(itemsize * size.batch * (size.m + size.n) * size.k / 4e6, 1)


def _start_time(size: Size, blocks: int) -> float:
    return 0.3 * min(size.batch * (size.m + size.n) * size.k / 5e4, 1) + 1.0e-3 * blocks


def _parts_time(size: Size, cut: Cut) -> float:
    return (cut.parts > 1) * (1.3 + 2.0e-6 * cut.partial_sums(size))


def _memory_time(size: Size, itemsize: int) -> float:
    batch, m, n, k = size
    return itemsize * batch * (m * k + n * k + m * n) / _MEMORY_BYTES_PER_US
