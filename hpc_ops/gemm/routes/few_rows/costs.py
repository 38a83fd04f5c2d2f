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
    intake = 1.04e-3 * tall * (1 + 0.572 * straddles) + 1.88e-4 * wide * (
        1 + 9.99 * _straddling(thin)
    )
    # The copy engine is slow to fill in the rows that a column-major matrix lacks.
    intake += 0.0802 * (not thin.row_major) * max(1 - tokens / _SQUARE, 0)
    intake += 0.0203 * (not large.row_major and rows % cut.tile_rows > 0)
    steps = ceil_div(size.k, 64 * cut.cluster * cut.parts)
    waves, area = ceil_div(blocks, resident), cut.tile_rows * cut.tile_tokens
    tensor_cores = 8.34e-4 * ceil_div(cut.tile_rows, 64) * cut.tile_tokens
    step = overlapped(5.1, 0.0365 + intake, tensor_cores)
    tile_end = (
        6.95e-5 * area * (1 + 2.04 * (size.n % 4 > 0) + 0.203 * is_fp32_out + 0.373 * cut.swapped)
    )
    loop = waves * steps * step + (waves - 1) * (0.154 + 1.09 * tile_end)
    memory = _memory_time(size, 2) * (0.668 + 0.0355 * straddles + 0.0147 * (not large.row_major))
    memory += 0.917 * is_fp32_out * 2 * size.batch * size.m * size.n / _MEMORY_BYTES_PER_US
    # Rows that several blocks read hold up their loads, the large factor's most.
    reads = blocks * steps * (tall + wide) * 64 / (size.batch * (size.m + size.n) * size.k)
    token_tiles = ceil_div(tokens, cut.tile_tokens)
    memory *= 1 + 0.0362 * max(reads - 1, 0) + 0.135 * min(token_tiles - 1, 2)
    # Short stages keep too few bytes on their way.
    memory *= 1 + 0.0733 * max(7.22e03 / (blocks * cut.tile_rows) - 1, 0) ** 0.5
    exchange = (cut.cluster > 1) * (0.0747 + 0.0387 * cut.cluster + 1.10e-4 * area)
    ends = 2.03 + tile_end + exchange + _start_time(size, blocks) + _parts_time(size, cut)
    return ends + overlapped(1.47, loop, memory)


def _straddling(layout: Layout) -> float:
    """How far a factor's lines are from starting on cache lines, or at least on sectors."""
    return 1 if layout.stride % 16 else 0.384 if layout.stride % _SQUARE else 0


def vector_time(
    size: Size,
    cut: Cut,
    blocks: int,
    warps: int,
    trips: int,
    large: Strides,
    thin: Strides,
    multiprocessors: int,
) -> float:
    """For 16-bit factors. `trips` is the steps of one warp."""
    crowd = ceil_div(blocks, multiprocessors) * warps
    k_major, tokens = large.column == 1, min(size.m, size.n, cut.tile_tokens)
    is_shifted = (large.row if k_major else large.column) % 8 > 0
    weight = (
        1 + 0.293 * cut.tile_tokens + 0.0204 * tokens + 0.566 * (not k_major) + 0.184 * is_shifted
    )
    weight += 0.0661 * tokens * (thin.column != 1)
    latency = (
        trips * (0.578 + 0.208 * _coldness(size, 2) + 0.0199 * is_shifted) * max(1, crowd / 16)
    )
    issue = crowd * weight * (4.02e-3 * trips + 0.017)
    exchange = (cut.cluster > 1) * (0.226 + 0.0411 * cut.cluster)
    ends = 1.33 + 1.26e-4 * cut.tile_rows * cut.tile_tokens + 2.35e-3 * warps
    memory = (0.379 + 0.0232 * is_shifted + 0.0139 * (not k_major)) * _memory_time(size, 2)
    work = overlapped(1.15, latency + issue, memory)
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
    latency = trips * (0.395 + 0.307 * _coldness(size, 4)) * max(1, crowd / 16)
    issue = crowd * (trips * (3.35e-3 + 3.50e-3 * cut.tile_tokens + 3.96e-3 * lines) + 0.0663)
    shuffles = 0.0127 * cut.tile_tokens * depth_lanes.bit_length()
    exchange = (cut.cluster > 1) * (0.345 + 0.0314 * cut.cluster)
    ends = 1.63 + 5.32e-5 * cut.tile_rows * cut.tile_tokens + 6.12e-3 * warps + shuffles
    work = overlapped(1.93, latency + issue, (0.74 + 0.0294 * lines) * _memory_time(size, 4))
    return ends + work + exchange + _start_time(size, blocks) + _parts_time(size, cut)


def dots_time(
    size: Size, lanes: int, threads: int, lines: float, itemsize: int, multiprocessors: int
) -> float:
    """`lines` is how many cache lines one load of a warp touches, in both factors together."""
    blocks = ceil_div(size.batch * size.m * size.n, threads // lanes)
    crowd, loads = ceil_div(blocks, multiprocessors) * threads / 32, ceil_div(size.k, lanes)
    trip = 0.317 + 0.196 * _coldness(size, itemsize)
    latency = (
        trip * ceil_div(loads, 8) * max(1, crowd / 24.3)
        + 0.31 * (loads > 2)
        + 0.269 * (itemsize == 2)
        + 8.16e-3 * lines
    )
    issue = crowd * (0.0154 + loads * (1.06e-3 + 2.03e-4 * lines)) + 1.48e-3 * blocks
    ends = 0.832 + 0.0313 * lanes.bit_length() + 9.93e-3 * (lanes > 32)
    memory = 0.411 * _memory_time(size, itemsize)
    return ends + overlapped(4.49, latency + issue, memory) + _start_time(size, 0)


def _coldness(size: Size, itemsize: int) -> float:
    """Small factors are likely to be in L2."""
    return min(itemsize * size.batch * (size.m + size.n) * size.k / 2.82e6, 1)


def _start_time(size: Size, blocks: int) -> float:
    return 0.205 * min(size.batch * (size.m + size.n) * size.k / 2.21e5, 1) + 5.70e-4 * blocks


def _parts_time(size: Size, cut: Cut) -> float:
    return (cut.parts > 1) * (2.87 + 8.91e-7 * cut.partial_sums(size))


def _memory_time(size: Size, itemsize: int) -> float:
    batch, m, n, k = size
    return itemsize * batch * (m * k + n * k + m * n) / _MEMORY_BYTES_PER_US
