"""A model of the kernel's time in microseconds, fitted to random products on an H100."""

from typing import NamedTuple

from hpc_ops.gemm.operands import CACHE_LINE_BYTES, Layout
from hpc_ops.gemm.problem import Size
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


def load_penalty(layout: Layout) -> float:
    """The extra traffic of an operand whose lines straddle cache lines or, worse, sectors."""
    line_bytes = 2 * (layout.stride | layout.batch_stride)
    straddling = (
        1.21 if line_bytes % _SECTOR_BYTES else 0.363 if line_bytes % CACHE_LINE_BYTES else 0
    )
    return straddling + 0.0988 * (not layout.row_major)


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

    epilogue = 0.5 * ragged + 0.865 * has_residual
    if activated:
        epilogue += 2.97 + 0.704 * (ragged or not (x_row_major and weight_row_major))
    between_tiles = 0.563 + area * (0.654 + epilogue) + 0.3 * (ragged and not overlap)
    loop += (waves + (rest + tail > 0) - 1) * between_tiles

    cluster = cluster_m * cluster_n
    last_stores = 0.885 + 1.22 * min(patches, clusters) * cluster / _BLOCKS
    last_epilogue = 1.62 * activated + 1 * ragged + 0.865 * has_residual
    ends = 2.24 + 0.06 * (cluster > 1) + 0.772 * activated + 0.2 * ragged
    ends += area * (last_stores + last_epilogue)
    return ends + float((loop**1.81 + _memory_time(size, traits) ** 1.81) ** (1 / 1.81))


def _step_time(tiling: Tiling, traits: Traits, clusters: int) -> float:
    """The longest of four concurrent times, and a little more where they are close."""
    tile_m, tile_n, cluster_m, cluster_n, stages = tiling[:5]
    x_penalty, weight_penalty, _, weight_row_major = traits[:4]
    x, weight = tile_m / _ROWS, (tile_n if weight_row_major else round_up(tile_n, BLOCK)) / _ROWS
    busy = clusters * cluster_m * cluster_n / _BLOCKS
    tensor_cores = 0.454 * tile_m * tile_n / _AREA * (1 + 0.0696 * busy)
    intake = 0.251 * (x + weight + 0.335 * (x * x_penalty + weight * weight_penalty))
    traffic = busy * (x * (1 + x_penalty) / cluster_n + weight * (1 + weight_penalty) / cluster_m)
    latency = (0.683 + 0.501 * (cluster_m * cluster_n > 1)) / stages
    longest: float = (tensor_cores**6 + intake**6 + (0.268 * traffic) ** 6 + latency**6) ** (1 / 6)
    # Traffic costs time even below L2's limit: it draws power, which lowers the clock.
    return longest + 0.107 * traffic


def _memory_time(size: Size, traits: Traits) -> float:
    batch, m, n, k = size
    straddling = 1 if n % 16 else 0.5 if n % 64 else 0
    loose_ends = n % 8 > 0 and not traits.overlap
    written = m * n * (1 + 0.39 * straddling + 0.5 * loose_ends)
    return batch * (5.39e-7 * ((m + n) * k + traits.has_residual * m * n) + 4.68e-7 * written)


def _store_time(area: float) -> float:
    return 1.03 + 2.39 * area


def _load_time(area: float) -> float:
    return 0.109 + 0.964 * area
