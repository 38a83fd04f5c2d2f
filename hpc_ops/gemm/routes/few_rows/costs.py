"""Models of the thin kernels' times in microseconds, fitted to random shapes."""

from hpc_ops.gemm.problem import Size
from hpc_ops.gemm.routes.few_rows.cuts import Cut
from hpc_ops.runtime.layout import ceil_div

_MEMORY_BYTES_PER_US = 3.05e6


def streamed_time(
    size: Size, cut: Cut, blocks: int, resident: int, loaded_rows: int, straddles: bool
) -> float:
    """`loaded_rows` is what a step brings of both factors. The large factor's lines may each
    straddle two of the cache's."""
    steps = ceil_div(size.k, 64 * cut.cluster * cut.parts)
    waves, area = ceil_div(blocks, resident), cut.tile_rows * cut.tile_tokens
    tensor_cores = 8.20e-4 * ceil_div(cut.tile_rows, 64) * cut.tile_tokens
    step = _overlapped(0.0709 + 7.42e-4 * loaded_rows, tensor_cores) * (1 + 0.265 * straddles)
    tile_end = 1.01e-4 * area * (1 + 0.695 * (size.n % 4 > 0))
    loop = waves * steps * step + (waves - 1) * (0.815 + 2.45 * tile_end)
    memory = _memory_time(size, 2) * (0.952 + 0.232 * straddles + 0.0162 * (waves > 1))
    exchange = (cut.cluster > 1) * (0.0861 + 0.0342 * cut.cluster + 1.31e-4 * area)
    ends = 1.96 + tile_end + exchange + _start_time(size, blocks) + _parts_time(size, cut)
    return ends + _overlapped(loop, memory)


def vector_time(
    size: Size, cut: Cut, blocks: int, warps: int, trips: int, k_major: bool, multiprocessors: int
) -> float:
    """For 16-bit factors. `trips` is the steps of one warp."""
    crowd = ceil_div(blocks, multiprocessors) * warps
    weight = 1 + 0.153 * cut.tile_tokens + 1.12 * (not k_major)
    latency = trips * 0.697 * max(1, crowd / 16)
    issue = crowd * weight * (0.011 * trips + 0.0332)
    exchange = (cut.cluster > 1) * (0.215 + 0.0102 * cut.cluster)
    ends = 1.18 + 1.22e-4 * cut.tile_rows * cut.tile_tokens + 2.38e-3 * warps
    work = _overlapped(latency + issue, 1.44 * _memory_time(size, 2))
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
    latency = trips * 0.685 * max(1, crowd / 16)
    issue = crowd * (trips * (3.98e-3 + 4.41e-3 * cut.tile_tokens + 2.16e-3 * lines) + 0.169)
    shuffles = 6.24e-3 * cut.tile_tokens * depth_lanes.bit_length()
    exchange = (cut.cluster > 1) * (0.187 + 0.0275 * cut.cluster)
    ends = 1.1 + 4.41e-5 * cut.tile_rows * cut.tile_tokens + 4.81e-3 * warps + shuffles
    work = _overlapped(latency + issue, 1.35 * _memory_time(size, 4))
    return ends + work + exchange + _start_time(size, blocks) + _parts_time(size, cut)


def dots_time(
    size: Size, lanes: int, threads: int, lines: float, itemsize: int, multiprocessors: int
) -> float:
    """`lines` is how many cache lines one load of a warp touches, in both factors together."""
    blocks = ceil_div(size.batch * size.m * size.n, threads // lanes)
    crowd, loads = ceil_div(blocks, multiprocessors) * threads / 32, ceil_div(size.k, lanes)
    latency = 0.826 * ceil_div(loads, 8) * max(1, crowd / 40) + 0.18 * (loads > 2)
    issue = crowd * (7.26e-3 + loads * (1.50e-3 + 1.33e-4 * lines)) + 5.68e-4 * blocks
    ends = 0.379 + 0.0394 * lanes.bit_length() + 0.0318 * (lanes > 32)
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
