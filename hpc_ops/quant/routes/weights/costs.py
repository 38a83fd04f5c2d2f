"""The weight-only kernels' times in microseconds on an H100, fitted to random shapes."""

from hpc_ops.gemm.routes.concurrency import overlapped
from hpc_ops.gemm.routes.dense.tilings import Tiling
from hpc_ops.gemm.routes.few_rows.cuts import Cut, resident_clusters
from hpc_ops.quant.routes.weights.launches import UNIT, Factors
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import ceil_div

_BYTES_PER_US = 3_050_000
# Of the direct kernel, for each tile of tokens.
_RESIDENT_WARPS = {8: 24, 16: 16, 32: 8}


def streamed_time(card: Card, factors: Factors, cut: Cut, turns: int, parts: int) -> float:
    m, n, k = factors.problem[:3]
    _, rows, tokens, cluster, _ = cut
    units = ceil_div(k, (UNIT << factors.is_int4) * turns * cluster) << factors.is_int4
    waves = ceil_div(ceil_div(m, tokens) * ceil_div(n, rows), resident_clusters(card, cluster))
    groups, area = ceil_div(rows, 64) * turns, rows * min(m, tokens)
    decoding = 0.117 + 0.0785 * (not factors.is_int4) + 0.0691 * (parts == 0) + 0.037 * (parts > 1)
    products, loads = 0.00148 * tokens, 0.00231 * turns * tokens
    unit = overlapped(1.32, 0.0186 + decoding, groups * decoding, groups * products, loads)
    end = 1.1 + 8.07e-05 * area + 0.207 * groups + 0.171 * (turns > 1) + 0.00455 * tokens * turns
    end += (cluster > 1) * (0.175 + 0.0767 * cluster + 7.27e-05 * area)
    memory = 0.9 * factors.moved_bytes / _BYTES_PER_US
    return 1.2 + waves * end + overlapped(3.29, waves * units * unit, memory)


def tiled_time(card: Card, factors: Factors, tiling: Tiling, patches: int) -> float:
    m, _, k = factors.problem[:3]
    line_units, width = 1 + factors.is_int4, tiling.tile_m / 256
    steps, shares = ceil_div(k, UNIT * line_units), tiling.cluster_n > 1
    waves = ceil_div(patches - tiling.split_patches, tiling.clusters)
    # The more of the card is at work, the slower its tensor cores run.
    busy = tiling.clusters * tiling.cluster_n / card.multiprocessors
    decoding = 0.664 + 0.219 * (not factors.is_int4) + 0.143 * factors.is_fine
    step = line_units * overlapped(2.37, decoding, width * (0.66 + 0.488 * busy))
    step *= 1 - 0.00766 * shares + 0.0424 * (m < tiling.tile_m)
    time = 1.5 + 0.253 * shares + 2.4 * width + waves * (0.739 + 0.548 * width + steps * step)
    if tiling.split_patches:
        parts = 1.39 * (tiling.splits - 1) + 3.51 * tiling.split_patches / tiling.clusters
        time += tiling.first_steps * step + 1.02 + width * parts
    return time


def direct_time(
    card: Card, factors: Factors, cut: Cut, turns: int, blocks: int, warps: int
) -> float:
    m, _, k = factors.problem[:3]
    trips, tokens, is_bytes = ceil_div(k, UNIT * turns), cut.tile_tokens, not factors.is_int4
    crowd = ceil_div(blocks, card.multiprocessors) * warps
    trip = 0.0492 * (1 + (tokens > 8)) * (1 + 0.36 * is_bytes) + 0.00274 * min(m, tokens)
    issue = crowd * (trips * trip + 0.00717 * tokens)
    waves = ceil_div(crowd, _RESIDENT_WARPS[tokens])
    latency = waves * (0.397 + trips * (0.468 + 0.031 * tokens + 0.0347 * is_bytes))
    memory = 0.95 * factors.moved_bytes / _BYTES_PER_US
    return 1.48 + 0.0216 * turns + overlapped(2, issue, latency, memory)
