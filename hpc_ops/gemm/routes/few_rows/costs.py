"""Models of the thin kernels' times in microseconds, fitted to random shapes."""

from hpc_ops.gemm.problem import Size
from hpc_ops.gemm.routes.few_rows.cuts import Cut
from hpc_ops.runtime.layout import ceil_div

_MEMORY_BYTES_PER_US = 3.05e6


def streamed_time(size: Size, cut: Cut, blocks: int, resident: int, loaded_rows: int) -> float:
    """`loaded_rows` is what a step brings of both factors."""
    steps = ceil_div(size.k, 64 * cut.cluster * cut.parts)
    waves, area = ceil_div(blocks, resident), cut.tile_rows * cut.tile_tokens
    tensor_cores = 7.53e-4 * ceil_div(cut.tile_rows, 64) * cut.tile_tokens
    step = _overlapped(0.121 + 7.22e-4 * loaded_rows, tensor_cores)
    tile_end = 1.03 + 9.75e-5 * area * (1 + 0.919 * (size.n % 4 > 0))
    traffic = _memory_time(size, 2) + 1.61e-5 * blocks * steps * loaded_rows
    exchange = (cut.cluster > 1) * (0.203 + 0.0373 * cut.cluster + 6.56e-5 * area)
    work = _overlapped(waves * (steps * step + tile_end), traffic)
    return 0.934 + work + exchange + _start_time(size, blocks) + _parts_time(size, cut)


def vector_time(
    size: Size, cut: Cut, blocks: int, warps: int, trips: int, k_major: bool, multiprocessors: int
) -> float:
    """For 16-bit factors. `trips` is the steps of one warp."""
    crowd = ceil_div(blocks, multiprocessors) * warps
    weight = 1 + 0.0982 * cut.tile_tokens + 0.907 * (not k_major)
    latency = trips * 0.691 * max(1, crowd / 16)
    issue = crowd * weight * (0.0133 * trips + 0.043)
    exchange = (cut.cluster > 1) * (0.316 + 0.014 * cut.cluster)
    ends = 1.23 + 1.62e-4 * cut.tile_rows * cut.tile_tokens + 4.60e-3 * warps
    work = _overlapped(latency + issue, 1.64 * _memory_time(size, 2))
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
    latency = trips * 0.673 * max(1, crowd / 16)
    issue = crowd * (trips * (4.65e-3 + 4.77e-3 * cut.tile_tokens + 2.50e-3 * lines) + 0.15)
    shuffles = 5.54e-3 * cut.tile_tokens * depth_lanes.bit_length()
    exchange = (cut.cluster > 1) * (0.243 + 0.0246 * cut.cluster)
    ends = 1.25 + 6.10e-5 * cut.tile_rows * cut.tile_tokens + 7.18e-3 * warps + shuffles
    work = _overlapped(latency + issue, 1.51 * _memory_time(size, 4))
    return ends + work + exchange + _start_time(size, blocks) + _parts_time(size, cut)


def dots_time(
    size: Size, lanes: int, threads: int, lines: float, itemsize: int, multiprocessors: int
) -> float:
    """`lines` is how many cache lines one load of a warp touches, in both factors together."""
    blocks = ceil_div(size.batch * size.m * size.n, threads // lanes)
    crowd, loads = ceil_div(blocks, multiprocessors) * threads / 32, ceil_div(size.k, lanes)
    latency = 0.675 * ceil_div(loads, 8) * max(1, crowd / 40) + 0.148 * (loads > 2)
    issue = crowd * (7.22e-3 + loads * (1.99e-3 + 1.41e-4 * lines)) + 6.71e-4 * blocks
    ends = 0.527 + 0.0357 * lanes.bit_length() + 0.049 * (lanes > 32)
    return ends + _overlapped(latency + issue, _memory_time(size, itemsize)) + _start_time(size, 0)


def _start_time(size: Size, blocks: int) -> float:
    """Small factors are likely to be in L2."""
    return 0.3 * min(size.batch * (size.m + size.n) * size.k / 50_000, 1) + 1.0e-3 * blocks


def _parts_time(size: Size, cut: Cut) -> float:
    return (cut.parts > 1) * (1.2 + 2.0e-6 * cut.partial_sums(size))


def _memory_time(size: Size, itemsize: int) -> float:
    batch, m, n, k = size
    return itemsize * batch * (m * k + n * k + m * n) / _MEMORY_BYTES_PER_US


def _overlapped(first: float, second: float) -> float:
    """The longer of two concurrent times, and a little more where they are close."""
    return float((first**4 + second**4) ** 0.25)
