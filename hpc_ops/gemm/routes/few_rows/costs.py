"""Models of the thin kernels' times in microseconds, fitted with the other routes' on an H100."""

from hpc_ops.gemm.operands import Layout
from hpc_ops.gemm.problem import Size
from hpc_ops.gemm.routes.concurrency import overlapped
from hpc_ops.gemm.routes.few_rows.cuts import Cut
from hpc_ops.gemm.routes.few_rows.views import Strides
from hpc_ops.runtime.layout import ceil_div

_MEMORY_BYTES_PER_US = 3_050_000
_SQUARE = 64
# The streamed kernel starts to load before the prior kernel ends.
_STREAMING = 0.94


def streamed_time(
    size: Size, cut: Cut, blocks: int, resident: int, large: Layout, thin: Layout, is_fp32_out: bool
) -> float:
    tokens, rows = sorted(size[1:3])
    # The rows that a step brings of each factor.
    tall = min(cut.tile_rows, rows) if large.row_major else cut.tile_rows
    wide = min(cut.tile_tokens, tokens) if thin.row_major else max(cut.tile_tokens, _SQUARE)
    straddles = _straddling(large)
    intake = 8.50e-4 * tall * (1 + 1.57 * straddles)
    intake += wide * (1.32e-4 + 1.94e-3 * _straddling(thin))
    # The copy engine is slow to fill in the rows that a column-major matrix lacks.
    lacking = (not thin.row_major) * max(1 - tokens / _SQUARE, 0)
    intake += 0.0885 * lacking
    intake += 0.0205 * (not large.row_major and rows % cut.tile_rows > 0)
    steps = ceil_div(size.k, 64 * cut.cluster * cut.parts)
    waves, area = ceil_div(blocks, resident), cut.tile_rows * cut.tile_tokens
    tensor_cores = 9.80e-4 * ceil_div(cut.tile_rows, 64) * cut.tile_tokens
    step = overlapped(1.72, 0.0882 + intake, tensor_cores)
    store = 1 + 2.63 * (size.n % 4 > 0) + 0.423 * is_fp32_out + 0.604 * cut.swapped
    tile_end = 7.51e-5 * area * store
    loop = waves * steps * step + (waves - 1) * (0.151 + 1.75 * tile_end)
    memory = _memory_time(size, 2) * (
        _STREAMING + 0.0162 * straddles + 0.0288 * (not large.row_major)
    )
    memory += is_fp32_out * 2 * size.batch * size.m * size.n / _MEMORY_BYTES_PER_US
    # Rows that several blocks read hold up their loads, the large factor's most.
    reads = blocks * steps * (tall + wide) * 64 / (size.batch * (size.m + size.n) * size.k)
    token_tiles = ceil_div(tokens, cut.tile_tokens)
    memory *= 1 + 1.00e-3 * max(reads - 1, 0) + 0.161 * min(token_tiles - 1, 2)
    # A thin factor that is slow to load holds up the large one's stages.
    memory *= 1 + 0.217 * lacking + 0.0404 * _straddling(thin)
    # Short stages keep too few bytes on their way.
    memory *= 1 + 0.126 * max(3180 / (blocks * cut.tile_rows) - 1, 0) ** 0.5
    exchange = (cut.cluster > 1) * (0.0245 + 0.0281 * cut.cluster + 8.75e-5 * area)
    ends = 1.95 + tile_end + exchange + _start_time(size, blocks)
    ends += (cut.parts > 1) * (2.29 + 8.51e-7 * cut.partial_sums(size))
    return ends + overlapped(4.97, loop, memory)


def _straddling(layout: Layout) -> float:
    """How far a factor's lines are from starting on cache lines, or at least on sectors."""
    return 1 if layout.stride % 16 else 0.415 if layout.stride % _SQUARE else 0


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
    weight = 1 + 0.272 * cut.tile_tokens + 1.13 * (not k_major) + 0.526 * is_shifted
    weight += tokens * (8.02e-3 + 0.0421 * (thin.column != 1))
    latency = trips * (0.491 + 0.511 * _coldness(size, 2)) * max(1, crowd / 16)
    issue = crowd * weight * (2.87e-3 * trips + 0.0165)
    exchange = (cut.cluster > 1) * (0.246 + 0.0431 * cut.cluster)
    ends = 1.44 + 1.47e-4 * cut.tile_rows * cut.tile_tokens + 7.04e-3 * warps
    memory = (1 + 9.45e-3 * is_shifted + 5.12e-3 * (not k_major)) * _memory_time(size, 2)
    work = overlapped(3.46, latency + issue, memory)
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
    latency = trips * (0.357 + 0.402 * _coldness(size, 4)) * max(1, crowd / 16)
    issue = crowd * (trips * (1.89e-3 + 4.56e-3 * cut.tile_tokens + 1.16e-3 * lines) + 0.083)
    shuffles = 0.0119 * cut.tile_tokens * depth_lanes.bit_length()
    exchange = (cut.cluster > 1) * (0.31 + 0.0529 * cut.cluster)
    ends = 1.55 + 5.53e-5 * cut.tile_rows * cut.tile_tokens + 6.77e-3 * warps + shuffles
    work = overlapped(3.7, latency + issue, (1 + 0.0516 * lines) * _memory_time(size, 4))
    return ends + work + exchange + _start_time(size, blocks) + _parts_time(size, cut)


def dots_time(
    size: Size, lanes: int, threads: int, lines: float, itemsize: int, multiprocessors: int
) -> float:
    """`lines` is how many cache lines one load of a warp touches, in both factors together."""
    blocks = ceil_div(size.batch * size.m * size.n, threads // lanes)
    crowd, loads = ceil_div(blocks, multiprocessors) * threads / 32, ceil_div(size.k, lanes)
    trip = 0.26 + 0.289 * _coldness(size, itemsize)
    latency = trip * ceil_div(loads, 8) * max(1, crowd / 25.6) + 0.301 * (loads > 2)
    latency += 0.265 * (itemsize == 2) + 7.70e-3 * lines
    issue = crowd * (0.0144 + loads * (1.17e-3 + 1.81e-4 * lines)) + 1.26e-3 * blocks
    ends = 0.885 + 0.0381 * lanes.bit_length() + 5.34e-3 * (lanes > 32)
    memory = _memory_time(size, itemsize)
    return ends + overlapped(18.0, latency + issue, memory) + _start_time(size, 0)


def _coldness(size: Size, itemsize: int) -> float:
    """Small factors are likely to be in L2."""
    return min(itemsize * size.batch * (size.m + size.n) * size.k / 3.09e6, 1)


def _start_time(size: Size, blocks: int) -> float:
    return 0.174 * min(size.batch * (size.m + size.n) * size.k / 2.35e5, 1) + 1.69e-4 * blocks


def _parts_time(size: Size, cut: Cut) -> float:
    """The second launch of a `vector` plan."""
    return (cut.parts > 1) * (3.0 + 1.20e-6 * cut.partial_sums(size))


def _memory_time(size: Size, itemsize: int) -> float:
    batch, m, n, k = size
    return itemsize * batch * (m * k + n * k + m * n) / _MEMORY_BYTES_PER_US
