"""`weights_tiled`: Hopper's persistent kernel for many tokens."""

from collections.abc import Iterator

from hpc_ops.gemm.routes.dense.tilings import Tiling
from hpc_ops.quant.routes.weights.costs import tiled_time
from hpc_ops.quant.routes.weights.launches import Factors, Kernel
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import ceil_div

_LEAST_TOKENS = 65
# The tokens that are walked together, so that a wave's share of them stays in L2.
_BAND_TOKENS = 1024
# These mirror csrc/quant/weights/sm90/tiled.cuh.
_TILE_TOKENS = 128, 192, 256
_TILE_ROWS = 128
_LINE_BYTES = 128
_BARRIER_BYTES = 1024


def kernels(card: Card, factors: Factors) -> Iterator[Kernel]:
    m, n, _ = factors.problem[:3]
    for tokens in _TILE_TOKENS if m >= _LEAST_TOKENS else ():
        fixed, stage = (
            _BARRIER_BYTES + 2 * (tokens + _TILE_ROWS) * _LINE_BYTES,
            tokens * _LINE_BYTES,
        )
        stages = min((card.shared_bytes - fixed) // stage, 8)
        for cluster in (1, 2):
            patches = ceil_div(m, tokens) * ceil_div(n, _TILE_ROWS * cluster)
            clusters, band = min(patches, card.clusters(cluster)), _BAND_TOKENS // tokens
            if patches < 2**30:
                tiling = Tiling(tokens, _TILE_ROWS, 1, cluster, stages, clusters, band, 0, 1, 0)
                time = tiled_time(factors, tiling, ceil_div(patches, clusters))
                yield Kernel(time, "tiled", str(tiling), (tiling,), fixed + stages * stage)
