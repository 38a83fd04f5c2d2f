"""Models of the weight-only kernels' times in microseconds, fitted on an H100."""

from hpc_ops.gemm.routes.concurrency import overlapped
from hpc_ops.gemm.routes.dense.tilings import Tiling
from hpc_ops.gemm.routes.few_rows.cuts import Cut, resident_clusters
from hpc_ops.quant.routes.weights.launches import UNIT, Factors
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import ceil_div

_BYTES_PER_US = 3_050_000


def streamed_time(card: Card, factors: Factors, cut: Cut, turns: int, parts: int) -> float:
    m, n, k = factors.problem[:3]
    units = ceil_div(k, (UNIT << factors.is_int4) * turns * cut.cluster) << factors.is_int4
    tiles = ceil_div(m, cut.tile_tokens) * ceil_div(n, cut.tile_rows)
    waves = ceil_div(tiles, resident_clusters(card, cut.cluster))
    groups = ceil_div(cut.tile_rows, 64) * turns
    decoding = (0.085 if factors.is_int4 else 0.13) + 0.04 * (not parts)
    unit = overlapped(3, 0.2, groups * decoding, groups * cut.tile_tokens * 0.0024)
    end = 0.5 + 7e-5 * cut.tile_rows * cut.tile_tokens * turns + 0.3 * (cut.cluster > 1)
    return (
        1.5 + waves * end + overlapped(5, waves * units * unit, factors.moved_bytes / _BYTES_PER_US)
    )


def tiled_time(factors: Factors, tiling: Tiling, patches: int) -> float:
    line_units = 1 + factors.is_int4
    steps = ceil_div(factors.problem.k, UNIT * line_units)
    waves = ceil_div(patches - tiling.split_patches, tiling.clusters)
    step = line_units * (0.38 + 0.0036 * tiling.tile_m)
    tail = (tiling.splits > 1) * (tiling.first_steps * step + 2.5 * (tiling.splits - 1))
    return 3 + waves * (0.6 + steps * step) + tail


def direct_time(
    card: Card, factors: Factors, cut: Cut, turns: int, blocks: int, warps: int
) -> float:
    trips = ceil_div(factors.problem.k, UNIT * turns)
    crowd = ceil_div(blocks, card.multiprocessors) * warps
    issue = crowd * trips * 0.005 * cut.tile_tokens
    return 1.6 + overlapped(3, 0.6 * trips + issue, factors.moved_bytes / _BYTES_PER_US)
