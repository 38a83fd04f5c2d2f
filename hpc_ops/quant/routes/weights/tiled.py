"""`weights_tiled`: Hopper's persistent kernel for many tokens."""

from collections.abc import Iterator

from hpc_ops.gemm.problem import Size
from hpc_ops.gemm.routes.dense.tilings import BLOCK, Grid, Tiling, split
from hpc_ops.quant.routes.weights.costs import tiled_time
from hpc_ops.quant.routes.weights.launches import UNIT, Factors, Kernel
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import ceil_div

_LEAST_TOKENS = 65
# The tokens that are walked together, so that a wave's share of them stays in L2.
_BAND_TOKENS = 1024
# What it takes to store a part of a split sum, and to load one, in units of K.
_PART_UNITS = 2.0, 2.0
# The scheduler counts in 32 bits.
_MOST_PATCHES = 2**30
# These mirror csrc/quant/weights/sm90/tiled.cuh.
_INT4_TOKENS = range(128, 257, 16)
_BYTE_TOKENS = 128, 192, 256
_TILE_ROWS = 128
_LINE_BYTES = 128
_BARRIER_BYTES = 1024
_MOST_STAGES = 8


def kernels(card: Card, factors: Factors) -> Iterator[Kernel]:
    m, n, _ = factors.problem[:3]
    widths = _INT4_TOKENS if factors.is_int4 else _BYTE_TOKENS
    # Of the widths that make as many tiles, the narrowest.
    narrowest = {ceil_div(m, tokens): tokens for tokens in reversed(widths)}
    for tokens in narrowest.values() if m >= _LEAST_TOKENS else ():
        fixed = _BARRIER_BYTES + 2 * (tokens + _TILE_ROWS) * _LINE_BYTES
        stages = min((card.shared_bytes - fixed) // (tokens * _LINE_BYTES), _MOST_STAGES)
        shared_bytes = fixed + stages * tokens * _LINE_BYTES
        for cluster in (1, 2):
            patches = ceil_div(m, tokens) * ceil_div(n, _TILE_ROWS * cluster)
            grid = Grid(tokens, _TILE_ROWS, 1, cluster, stages, card.clusters(cluster), patches)
            for tiling in _tilings(factors, grid) if patches <= _MOST_PATCHES else ():
                time, label = tiled_time(card, factors, tiling, patches), str(tiling)
                yield Kernel(time, "tiled", label, (tiling,), shared_bytes, tiling.partial_sums)


def _tilings(factors: Factors, grid: Grid) -> Iterator[Tiling]:
    """Whole tiles, and a last wave that is split along K."""
    m, n, k = factors.problem[:3]
    band, line_units = _BAND_TOKENS // grid.tile_m, 1 + factors.is_int4
    steps = ceil_div(k, UNIT * line_units)
    yield Tiling(*grid[:5], min(grid.patches, grid.resident), band, 0, 1, steps)
    part_steps = (units / line_units for units in _PART_UNITS)
    if tiling := split(grid, Size(1, m, n, steps * BLOCK), *part_steps):
        yield tiling._replace(band=band)
