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
    # Decoding and the tensor cores hardly overlap, so their times add up.
    work = 0.105 + 0.0813 * (not factors.is_int4) + 0.077 * (parts == 0) + 0.0387 * (parts > 1)
    work += 1.37e-3 * tokens
    unit = overlapped(1.56, 0.0491 + work, groups * work, 0.0303 * turns)
    end = 0.962 + 1.02e-4 * area + 0.233 * groups + 0.261 * (turns > 1) + 5.89e-3 * tokens * turns
    end += (cluster > 1) * (0.111 + 0.0765 * cluster + 3.35e-5 * area)
    memory = 0.9 * factors.moved_bytes / _BYTES_PER_US
    return 1.2 + waves * end + overlapped(3.77, waves * units * unit, memory)


def tiled_time(factors: Factors, tiling: Tiling, patches: int) -> float:
    line_units, width = 1 + factors.is_int4, tiling.tile_m / 256
    steps, shares = ceil_div(factors.problem.k, UNIT * line_units), tiling.cluster_n > 1
    waves = ceil_div(patches - tiling.split_patches, tiling.clusters)
    unit = 0.365 + 0.888 * width + 0.143 * (not factors.is_int4) + 0.0674 * factors.is_fine
    step = line_units * (unit - 4.95e-3 * shares)
    time = 2.44 + 0.26 * shares + 0.751 * width + waves * (1.32 + steps * step)
    if tiling.split_patches:
        time += tiling.first_steps * step + 1.71 + width * (0.818 + 1.25 * (tiling.splits - 1))
    return time


def direct_time(
    card: Card, factors: Factors, cut: Cut, turns: int, blocks: int, warps: int
) -> float:
    m, _, k = factors.problem[:3]
    trips, tokens, is_bytes = ceil_div(k, UNIT * turns), cut.tile_tokens, not factors.is_int4
    crowd = ceil_div(blocks, card.multiprocessors) * warps
    trip = 0.0517 * (1 + (tokens > 8)) * (1 + 0.166 * is_bytes) + 1.34e-3 * min(m, tokens)
    issue = crowd * (trips * trip + 0.01 * tokens)
    waves = ceil_div(crowd, _RESIDENT_WARPS[tokens])
    latency = waves * (0.676 + trips * (0.357 + 0.0332 * tokens + 0.16 * is_bytes))
    memory = 1.07 * factors.moved_bytes / _BYTES_PER_US
    return 0.928 + 0.0468 * turns + overlapped(2, issue, latency, memory)
