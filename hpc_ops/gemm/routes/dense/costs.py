"""A model of the kernel's time in microseconds, fitted with the other routes' on an H100."""

from typing import NamedTuple

from hpc_ops.gemm.operands import CACHE_LINE_BYTES, Layout
from hpc_ops.gemm.problem import Size
from hpc_ops.gemm.routes.concurrency import overlapped
from hpc_ops.gemm.routes.dense.tilings import BLOCK, Grid, Tiling
from hpc_ops.runtime.layout import ceil_div, round_up

# Costs are those of the largest tile, on a whole H100.
_AREA = 128 * 256
_ROWS = 128 + 256
_BLOCKS = 132
_SECTOR_BYTES = 32


class Traits(NamedTuple):
    """What a product's time depends on, besides its size and tiling."""

    # From `load_penalty`.
    x_penalty: float = 0.0
    weight_penalty: float = 0.0
    x_row_major: bool = True
    weight_row_major: bool = True
    activated: bool = False
    has_residual: bool = False
    overlap: int = 0


_PLAIN = Traits()


def load_penalty(layout: Layout, rows: int) -> float:
    """The extra traffic of an operand whose lines straddle cache lines or, worse, sectors."""
    line_bytes = 2 * (layout.stride | layout.batch_stride)
    straddling = (
        1.17 if line_bytes % _SECTOR_BYTES else 0.328 if line_bytes % CACHE_LINE_BYTES else 0
    )
    if layout.row_major:
        return straddling
    # The copy engine is slow to fill in the rows that a column-major matrix lacks.
    return straddling + 0.08 + 2.17 * (rows < BLOCK)


def rough_times(grid: Grid, steps: int, traits: Traits) -> tuple[float, float]:
    """A cheap guess, unsplit and split, that picks the grids worth a closer look."""
    tile_m, tile_n, cluster_m, cluster_n, _, resident, patches = grid
    x, weight = tile_m * (1 + traits.x_penalty), tile_n * (1 + traits.weight_penalty)
    area, traffic = tile_m * tile_n / _AREA, (x / cluster_n + weight / cluster_m) / _ROWS
    tile = steps * (max(0.5 * area, 0.3 * traffic, 0.12) + 0.12 * traffic) + 0.5 + 1.5 * area
    return -(patches // -resident) * tile, patches / resident * tile + 2 + 3 * area


def part_steps(grid: Grid) -> tuple[float, float]:
    """The steps that it takes to store a part of a split sum, and to load one."""
    area = grid.tile_m * grid.tile_n / _AREA
    step = 0.05 + 0.55 * area
    return _store_time(area) / step, _load_time(area) / step


def kernel_time(size: Size, tiling: Tiling, patches: int, traits: Traits = _PLAIN) -> float:
    tile_m, tile_n, cluster_m, cluster_n, _, clusters, _, tail, splits, first_steps = tiling
    _, _, x_row_major, weight_row_major, activated, has_residual, overlap = traits
    steps, area, ragged = ceil_div(size.k, BLOCK), tile_m * tile_n / _AREA, size.n % 8 > 0
    waves, rest = divmod(patches - tail, clusters)
    loop = waves and waves * steps * _step_time(tiling, traits, clusters)
    if rest:
        loop += steps * _step_time(tiling, traits, rest)
    if tail:
        parts = splits - 1
        step = _step_time(tiling, traits, min(clusters, tail * splits))
        later = (steps - first_steps) / parts * step + _store_time(area)
        loop += max(first_steps * step, ceil_div(tail * parts, clusters - tail) * later)
        loop += parts * _load_time(area)
        # A long product is limited by power, so filling its last wave gains less.
        loop *= 1 + 1.81e-3 * min(waves, 10)

    epilogue = 1.27 * ragged + 0.88 * has_residual
    if activated:
        epilogue += 2.1 + 1.5 * (ragged or not (x_row_major and weight_row_major))
    between_tiles = 0.763 + area * (1.03 + epilogue)
    if ragged and not overlap:
        between_tiles += 9.96 / steps
    loop += (waves + (rest + tail > 0) - 1) * between_tiles
    # The clock sags as a product goes on.
    loop *= 1 + 0.0462 * loop / (loop + 150)

    cluster = cluster_m * cluster_n
    last_stores = 2.06 + 0.032 * min(patches, clusters) * cluster / _BLOCKS
    last_epilogue = 1.52 * activated + 3 * ragged + 0.88 * has_residual
    ends = 2.1 + 0.0562 * (cluster_m > 1) + 0.0543 * (cluster_n > 1)
    ends += 0.865 * activated + 0.594 * ragged
    ends += area * (last_stores + last_epilogue)
    return ends + overlapped(3.37, loop, _memory_time(size, traits))


def _step_time(tiling: Tiling, traits: Traits, clusters: int) -> float:
    """The longest of four concurrent times, and a little more where they are close."""
    tile_m, tile_n, cluster_m, cluster_n, stages = tiling[:5]
    x_penalty, weight_penalty, _, weight_row_major = traits[:4]
    x, weight = tile_m / _ROWS, (tile_n if weight_row_major else round_up(tile_n, BLOCK)) / _ROWS
    busy = clusters * cluster_m * cluster_n / _BLOCKS
    tensor_cores = 0.493 * tile_m * tile_n / _AREA * (1 + 0.0469 * (tile_m == BLOCK))
    intake = 0.0433 * x + 0.464 * weight + 0.0669 * x * x_penalty + 0.0288 * weight * weight_penalty
    traffic = busy * (x * (1 + x_penalty) / cluster_n + weight * (1 + weight_penalty) / cluster_m)
    latency = (0.379 + 0.924 * (cluster_m > 1) + 1.25 * (cluster_n > 1)) / stages
    longest = overlapped(4.16, tensor_cores, intake, 0.338 * traffic, latency)
    # Traffic costs time even below L2's limit: it draws power, which lowers the clock.
    return longest + 0.11 * traffic


def _memory_time(size: Size, traits: Traits) -> float:
    batch, m, n, k = size
    straddling = 1 if n % 16 else 0.396 if n % 64 else 0
    written = m * n * (1 + 0.936 * straddling)
    return batch * (6.97e-7 * ((m + n) * k + traits.has_residual * m * n) + 3.82e-7 * written)


def _store_time(area: float) -> float:
    return 1.59 + 13.2 * area


def _load_time(area: float) -> float:
    return 0.0281 + 0.274 * area
