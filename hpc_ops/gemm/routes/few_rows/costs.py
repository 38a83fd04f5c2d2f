"""Models of the thin kernels' times in microseconds, fitted to 850 random shapes on an H100."""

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
    intake = 9.71e-4 * tall * (1 + 1.25 * straddles)
    intake += wide * (1.73e-4 + 1.97e-3 * _straddling(thin))
    # The copy engine is slow to fill in the rows that a column-major matrix lacks.
    lacking = (not thin.row_major) * max(1 - tokens / _SQUARE, 0)
    intake += 0.102 * lacking
    intake += 0.0124 * (not large.row_major and rows % cut.tile_rows > 0)
    steps = ceil_div(size.k, 64 * cut.cluster * cut.parts)
    waves, area = ceil_div(blocks, resident), cut.tile_rows * cut.tile_tokens
    tensor_cores = 9.72e-4 * ceil_div(cut.tile_rows, 64) * cut.tile_tokens
    step = overlapped(1.65, 0.0899 + intake, tensor_cores)
    store = 1 + 2.12 * (size.n % 4 > 0) + 0.475 * is_fp32_out + 0.516 * cut.swapped
    tile_end = 6.99e-5 * area * store
    loop = waves * steps * step + (waves - 1) * (0.188 + 1.68 * tile_end)
    memory = _memory_time(size, 2) * (_STREAMING + 0.0157 * straddles + 0.0264 * (not large.row_major))
    memory += is_fp32_out * 2 * size.batch * size.m * size.n / _MEMORY_BYTES_PER_US
    # Rows that several blocks read hold up their loads, the large factor's most.
    reads = blocks * steps * (tall + wide) * 64 / (size.batch * (size.m + size.n) * size.k)
    token_tiles = ceil_div(tokens, cut.tile_tokens)
    memory *= 1 + 1.40e-3 * max(reads - 1, 0) + 0.144 * min(token_tiles - 1, 2)
    # A thin factor that is slow to load holds up the large one's stages.
    memory *= 1 + 0.193 * lacking + 0.0415 * _straddling(thin)
    # Short stages keep too few bytes on their way.
    memory *= 1 + 0.123 * max(2960.0 / (blocks * cut.tile_rows) - 1, 0) ** 0.5
    exchange = (cut.cluster > 1) * (0.0375 + 0.0282 * cut.cluster + 8.62e-5 * area)
    ends = 1.93 + tile_end + exchange + _start_time(size, blocks)
    ends += (cut.parts > 1) * (2.31 + 6.78e-7 * cut.partial_sums(size))
    return ends + overlapped(5.35, loop, memory)


def _straddling(layout: Layout) -> float:
    """How far a factor's lines are from starting on cache lines, or at least on sectors."""
    return 1 if layout.stride % 16 else 0.323 if layout.stride % _SQUARE else 0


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
    weight = 1 + 0.3 * cut.tile_tokens + 0.715 * (not k_major) + 0.489 * is_shifted
    weight += tokens * (8.44e-3 + 0.0695 * (thin.column != 1))
    latency = trips * (0.46 + 0.448 * _coldness(size, 2)) * max(1, crowd / 16)
    issue = crowd * weight * (4.32e-3 * trips + 0.016)
    exchange = (cut.cluster > 1) * (0.225 + 0.0396 * cut.cluster)
    ends = 1.48 + 1.13e-4 * cut.tile_rows * cut.tile_tokens + 4.71e-3 * warps
    memory = (1 + 0.0121 * is_shifted + 5.88e-3 * (not k_major)) * _memory_time(size, 2)
    work = overlapped(3.62, latency + issue, memory)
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
    latency = trips * (0.315 + 0.468 * _coldness(size, 4)) * max(1, crowd / 16)
    issue = crowd * (trips * (2.05e-3 + 4.48e-3 * cut.tile_tokens + 1.78e-3 * lines) + 0.0989)
    shuffles = 0.0123 * cut.tile_tokens * depth_lanes.bit_length()
    exchange = (cut.cluster > 1) * (0.262 + 0.0451 * cut.cluster)
    ends = 1.53 + 5.13e-5 * cut.tile_rows * cut.tile_tokens + 6.00e-3 * warps + shuffles
    work = overlapped(4.76, latency + issue, (1 + 0.0582 * lines) * _memory_time(size, 4))
    return ends + work + exchange + _start_time(size, blocks) + _parts_time(size, cut)


def dots_time(
    size: Size, lanes: int, threads: int, lines: float, itemsize: int, multiprocessors: int
) -> float:
    """`lines` is how many cache lines one load of a warp touches, in both factors together."""
    blocks = ceil_div(size.batch * size.m * size.n, threads // lanes)
    crowd, loads = ceil_div(blocks, multiprocessors) * threads / 32, ceil_div(size.k, lanes)
    trip = 0.25 + 0.328 * _coldness(size, itemsize)
    latency = trip * ceil_div(loads, 8) * max(1, crowd / 25.2) + 0.301 * (loads > 2)
    latency += 0.265 * (itemsize == 2) + 6.80e-3 * lines
    issue = crowd * (0.014 + loads * (9.68e-4 + 1.82e-4 * lines)) + 1.41e-3 * blocks
    ends = 0.903 + 0.0361 * lanes.bit_length() + 6.11e-3 * (lanes > 32)
    memory = _memory_time(size, itemsize)
    return ends + overlapped(26.2, latency + issue, memory) + _start_time(size, 0)


def _coldness(size: Size, itemsize: int) -> float:
    """Small factors are likely to be in L2."""
    return min(itemsize * size.batch * (size.m + size.n) * size.k / 3.13e6, 1)


def _start_time(size: Size, blocks: int) -> float:
    return 0.156 * min(size.batch * (size.m + size.n) * size.k / 1.87e5, 1) + 2.29e-4 * blocks


def _parts_time(size: Size, cut: Cut) -> float:
    """The second launch of a `vector` plan."""
    return (cut.parts > 1) * (2.82 + 9.94e-7 * cut.partial_sums(size))


def _memory_time(size: Size, itemsize: int) -> float:
    batch, m, n, k = size
    return itemsize * batch * (m * k + n * k + m * n) / _MEMORY_BYTES_PER_US
