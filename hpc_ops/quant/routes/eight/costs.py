"""Models of the Hopper kernels' times in microseconds, fitted on an H100."""

from typing import NamedTuple

from hpc_ops.gemm.routes.concurrency import overlapped
from hpc_ops.gemm.routes.dense.tilings import Grid
from hpc_ops.gemm.routes.few_rows.cuts import Cut
from hpc_ops.quant.routes.eight.factors import STEP_DEPTH, Factors
from hpc_ops.runtime.layout import ceil_div

# Costs are those of the largest tile, on a whole H100.
_WIDTH = 256
_AREA = 128 * _WIDTH
_ROWS = 128 + _WIDTH
_BLOCKS = 132
_BYTES_PER_US = 3_050_000


class _Step(NamedTuple):
    """What a step costs in one way to sum."""

    tensor_cores: float
    # A warpgroup takes this long however idle they are: a constant, and a term for its width.
    latency: float
    width_latency: float


# For a plain sum, and a promoted one with no scales of its steps, those of strips, or of columns.
# The last is for those of columns from a table.
_TILE_STEPS = (
    _Step(0.473, 0.0472, 0.231),
    _Step(0.495, 0.0422, 0.4),
    _Step(0.574, 0.0949, 0.354),
    _Step(0.888, 0.0946, 0.653),
    _Step(0.861, 0.0693, 0.53),
)
_FEW_ROWS_STEPS = (
    _Step(0.252, 0.132, 0.0129),
    _Step(0.286, 0.119, 0.242),
    _Step(0.595, 0.156, 0.259),
    _Step(0.549, 0.155, 0.362),
)


class Traits(NamedTuple):
    """What a product's time depends on, besides how it is cut."""

    m: int
    n: int
    steps: int
    # Its place in the lists above.
    summing: int
    is_stepwise: bool
    # How far rows are from starting on cache lines, or at least on sectors.
    straddling: float
    # The microseconds that memory needs for the factors, and for the output.
    reading: float
    writing: float


def traits_of(factors: Factors, has_strips: bool, is_fast: bool = False) -> Traits:
    m, n, k = factors.problem[:3]
    summing = 3 - has_strips if factors.is_stepwise else int(not (factors.is_integer or is_fast))
    strides = factors.x.stride | factors.weight.stride
    straddling = 1 if strides % 32 else 0.4 if strides % 128 else 0
    moved = (m + n) * k, m * n * factors.problem.out_dtype.itemsize
    steps, (reading, writing) = ceil_div(k, STEP_DEPTH), (size / _BYTES_PER_US for size in moved)
    return Traits(m, n, steps, summing, factors.is_stepwise, straddling, reading, writing)


def tiles_time(traits: Traits, grid: Grid, has_table: bool) -> float:
    m, n, steps, summing, is_stepwise, straddling, reading, writing = traits
    tile_m, tile_n, cluster_m, cluster_n, stages, resident, patches = grid
    costs = _TILE_STEPS[summing + has_table]
    cluster, area = cluster_m * cluster_n, tile_m * tile_n / _AREA
    x, weight, waves = min(tile_m, m) / _ROWS, min(tile_n, n) / _ROWS, ceil_div(patches, resident)
    busy = patches / waves * cluster / _BLOCKS
    fetched = x / cluster_n + weight / cluster_m
    traffic = busy * fetched * (1 + 0.923 * straddling)
    longest = overlapped(
        5.97,
        costs.tensor_cores * area,
        costs.latency + costs.width_latency * tile_n / _WIDTH,
        0.165 * (x + weight) + 0.33 * fetched * straddling,
        0.332 * traffic,
        (0.498 + 0.855 * (cluster > 1)) / stages,
    )
    # Traffic costs time even below L2's limit: it draws power, which lowers the clock.
    loop = waves * steps * (longest + 0.168 * traffic) + (waves - 1) * (0.952 + 0.646 * area)
    memory = 0.957 * reading * (1 + 0.109 * straddling) + 1.27 * writing
    ends = 1.84 + 2.8 * area + 0.0776 * (cluster > 1) + 0.481 * is_stepwise
    ends += 0.173 * (cluster > 2) + 2.13 * has_table + 0.369 * (is_stepwise and cluster > 1)
    return ends + overlapped(3.18, loop, memory)


def few_rows_time(traits: Traits, cut: Cut, blocks: int, resident: int) -> float:
    m, _, steps, summing, is_stepwise, straddling, reading, _ = traits
    _, rows, width, cluster, _ = cut
    costs, tokens, groups = _FEW_ROWS_STEPS[summing], min(width, m), ceil_div(rows, 64)
    intake = (tokens + rows) / _ROWS
    traffic = min(blocks / _BLOCKS, 1) * intake * (1 + 1.16 * straddling)
    longest = overlapped(
        2.89,
        costs.tensor_cores * groups * width / _WIDTH,
        costs.latency + costs.width_latency * width / _WIDTH,
        0.094 * intake * (1 + 3.89 * straddling),
        0.391 * traffic,
    )
    tile_end = 0.0811 * tokens / (cluster * (4 * groups + 3))
    tile_end += tokens * rows / _AREA * (2.19 + 4.95 * (cluster > 1))
    waves = ceil_div(blocks, resident)
    loop = waves * ceil_div(steps, cluster) * (longest + 0.0752 * traffic) + (waves - 1) * tile_end
    ends = 1.91 + tile_end + 0.233 * (cluster > 1) + 0.0719 * cluster + 0.16 * is_stepwise
    return ends + overlapped(2.68, loop, 0.872 * reading * (1 + 0.0263 * straddling))
