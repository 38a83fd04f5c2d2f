"""The persistent Hopper kernel, for large products."""

from functools import cache

from hpc_ops.gemm.problem import Size
from hpc_ops.gemm.routes.dense.tilings import Grid, unsplit
from hpc_ops.quant.routes.eight.costs import tiles_time, traits_of
from hpc_ops.quant.routes.eight.factors import STEP_DEPTH, STEPS_AHEAD, Factors, Kernel
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import ceil_div, round_up

ALGORITHM = "wgmma"

_CLUSTERS = ((1, 1), (2, 1), (1, 2))
# These leave some multiprocessors idle, which pays only if rows straddle cache lines.
_LARGE_CLUSTERS = ((2, 2), (4, 1), (1, 4))
# These mirror csrc/quant/eight/sm90.
_TILES = ((64, 64), (64, 128), (64, 256), *((128, n) for n in (64, 128, 160, 192, 224, 256)))
_FAST_WIDTHS = (128, 256)
_MOST_ROWS = 128
_WIDEST_TILE = 256
_MOST_STAGES = 12
_STRIP = 64
_WARP_ROWS = 16
_BUFFER_BYTES = 2048
_BARRIER_BYTES = 384


def kernels(card: Card, factors: Factors, is_fast: bool = False) -> list[Kernel]:
    m, n, k = factors.problem[:3]
    # The 16-bit product with the same bytes, whose tiles are dealt out alike.
    size = Size(1, m, n, ceil_div(k, 2))
    traits = traits_of(factors, _has_strips(factors), is_fast)
    tables = (
        (0, _table_floats(factors)) if factors.is_stepwise and not _has_strips(factors) else (0,)
    )
    clusters = _CLUSTERS + _LARGE_CLUSTERS if traits.straddling else _CLUSTERS
    found = []
    for tile_m, tile_n in _TILES:
        if not _takes(factors, tile_n, is_fast):
            continue
        stages, buffers, shared_bytes = _memory(
            card.shared_bytes, tile_m, tile_n, *_extras(factors, tile_n)
        )
        for cluster_m, cluster_n in clusters:
            if m <= tile_m * (cluster_m - 1) or n <= tile_n * (cluster_n - 1):
                continue
            patches = ceil_div(m, tile_m * cluster_m) * ceil_div(n, tile_n * cluster_n)
            resident = card.clusters(cluster_m * cluster_n)
            grid = Grid(tile_m, tile_n, cluster_m, cluster_n, stages, resident, patches)
            tiling = unsplit(grid, size)
            fields = tiling, buffers, is_fast
            for table in tables:
                time = tiles_time(traits, grid, has_table=table > 0)
                label = f"{tiling}{'/fast' * is_fast}{'/table' * (table > 0)}"
                found.append(Kernel(time, "eight_tiles", fields, label, shared_bytes, False, table))
    return found


def _table_floats(factors: Factors) -> int:
    """Of a `ScaleTable`."""
    m, n, k = factors.problem[:3]
    line = sum(round_up(side, _WIDEST_TILE) + _WIDEST_TILE for side in (m, n))
    return line * ceil_div(k, STEP_DEPTH)


def _has_strips(factors: Factors) -> bool:
    """Whether the columns of each strip share their scales."""
    return 1 << factors.weight.row_shift >= _STRIP


def _takes(factors: Factors, tile_n: int, is_fast: bool) -> bool:
    if not factors.is_stepwise:
        return not is_fast or tile_n in _FAST_WIDTHS
    return tile_n % _STRIP == 0


def _extras(factors: Factors, tile_n: int) -> tuple[int, int]:
    """The bytes of the zero points' terms, and those of each stage's scales."""
    columns = 0 if _has_strips(factors) else tile_n
    return (
        factors.has_zero_points * 8 * (_MOST_ROWS + tile_n),
        factors.step_scale_bytes(columns),
    )


@cache
def _memory(
    room: int, tile_m: int, tile_n: int, zero_bytes: int, scale_bytes: int
) -> tuple[int, int, int]:
    """The stages, each warp's buffers, and the block's shared memory."""
    fixed = round_up(4 * (_MOST_ROWS + 2 * tile_n) + _BARRIER_BYTES, 1024) + zero_bytes
    fixed += STEPS_AHEAD * scale_bytes
    stage, buffer = (
        (tile_m + tile_n) * STEP_DEPTH + scale_bytes,
        tile_m // _WARP_ROWS * _BUFFER_BYTES,
    )
    stages = min((room - fixed - buffer) // stage, _MOST_STAGES)
    buffers = max(count for count in (1, 2, 4) if fixed + stages * stage + count * buffer <= room)
    return stages, buffers, fixed + stages * stage + buffers * buffer
