"""Models of the thin kernels' times in microseconds, fitted to 850 random shapes on an H100."""

from hpc_ops.gemm.problem import Size
from hpc_ops.gemm.routes.few_rows.cuts import Cut
from hpc_ops.runtime.layout import ceil_div

_MEMORY_BYTES_PER_US = 3.05e6


def streamed_time(
    size: Size, cut: Cut, blocks: int, resident: int, loaded_rows: int, straddles: bool
) -> float:
    """`loaded_rows` is what a step brings of both factors.

    `straddles` says that the large factor's stride is no multiple of a cache line.
    """
    steps = ceil_div(size.k, 64 * cut.cluster * cut.parts)
    waves, area = ceil_div(blocks, resident), cut.tile_rows * cut.tile_tokens
    tensor_cores = 6.78e-4 * ceil_div(cut.tile_rows, 64) * cut.tile_tokens
    step = _overlapped(6.37e-3 + 9.43e-4 * loaded_rows, tensor_cores) * (1 + 1.15 * straddles)
    tile_end = 1.04e-4 * area * (1 + 0.961 * (size.n % 4 > 0))
    loop = waves * steps * step + (waves - 1) * (0.517 + 0.644 * tile_end)
    memory = _memory_time(size, 2) * (0.941 + 0.117 * straddles)
    # Rows that several blocks read hold up their loads, the large factor's most.
    reads = blocks * steps * loaded_rows * 64 / (size.batch * (size.m + size.n) * size.k)
    token_tiles = ceil_div(min(size.m, size.n), cut.tile_tokens)
    memory *= 1 + 0.0343 * max(reads - 1, 0) + 0.04 * min(token_tiles - 1, 2)
    # Short stages keep too few bytes on their way.
    memory *= 1 + 0.0419 * max(8192 / (blocks * cut.tile_rows) - 1, 0) ** 0.5
    exchange = (cut.cluster > 1) * (0.0443 + 0.0406 * cut.cluster + 1.21e-4 * area)
    ends = 1.85 + tile_end + exchange + _start_time(size, blocks) + _parts_time(size, cut)
    return ends + _overlapped(loop, memory)


def vector_time(
    size: Size, cut: Cut, blocks: int, warps: int, trips: int, k_major: bool, multiprocessors: int
) -> float:
    """For 16-bit factors. `trips` is the steps of one warp."""
    crowd = ceil_div(blocks, multiprocessors) * warps
    weight = 1 + 0.158 * cut.tile_tokens + 1.81 * (not k_major)
    latency = trips * 0.736 * max(1, crowd / 16)
    issue = crowd * weight * (7.23e-3 * trips + 0.0332)
    exchange = (cut.cluster > 1) * (0.099 + 0.0168 * cut.cluster)
    ends = 1.02 + 6.53e-5 * cut.tile_rows * cut.tile_tokens + 1.71e-3 * warps
    work = _overlapped(latency + issue, 1.19 * _memory_time(size, 2))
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
    latency = trips * 0.486 * max(1, crowd / 16)
    issue = crowd * (trips * (4.83e-3 + 4.86e-3 * cut.tile_tokens + 4.19e-3 * lines) + 0.129)
    shuffles = 0.0154 * cut.tile_tokens * depth_lanes.bit_length()
    exchange = (cut.cluster > 1) * (0.121 + 0.0138 * cut.cluster)
    ends = 0.931 + 3.95e-5 * cut.tile_rows * cut.tile_tokens + 6.25e-3 * warps + shuffles
    work = _overlapped(latency + issue, 1.24 * _memory_time(size, 4))
    return ends + work + exchange + _start_time(size, blocks) + _parts_time(size, cut)


def dots_time(
    size: Size, lanes: int, threads: int, lines: float, itemsize: int, multiprocessors: int
) -> float:
    """`lines` is how many cache lines one load of a warp touches, in both factors together."""
    blocks = ceil_div(size.batch * size.m * size.n, threads // lanes)
    crowd, loads = ceil_div(blocks, multiprocessors) * threads / 32, ceil_div(size.k, lanes)
    latency = 0.174 * ceil_div(loads, 8) * max(1, crowd / 40) + 0.207 * (loads > 2)
    issue = crowd * (8.44e-3 + loads * (2.21e-3 + 1.25e-4 * lines)) + 1.00e-3 * blocks
    ends = 1.3 + 0.0432 * lanes.bit_length() + 0.0154 * (lanes > 32)
    return ends + _overlapped(latency + issue, _memory_time(size, itemsize)) + _start_time(size, 0)


def _start_time(size: Size, blocks: int) -> float:
    """Small factors are likely to be in L2."""
    return 0.3 * min(size.batch * (size.m + size.n) * size.k / 50_000, 1) + 1.0e-3 * blocks


def _parts_time(size: Size, cut: Cut) -> float:
    return (cut.parts > 1) * (1.3 + 2.0e-6 * cut.partial_sums(size))


def _memory_time(size: Size, itemsize: int) -> float:
    batch, m, n, k = size
    return itemsize * batch * (m * k + n * k + m * n) / _MEMORY_BYTES_PER_US


def _overlapped(first: float, second: float) -> float:
    """The longer of two concurrent times, and a little more where they are close."""
    return float((first**4 + second**4) ** 0.25)
