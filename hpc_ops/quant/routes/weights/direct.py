"""`weights_direct`: the kernel for any card, and for small products."""

from collections.abc import Iterator

from hpc_ops.gemm.routes.few_rows.cuts import Cut
from hpc_ops.quant.routes.weights.costs import direct_time
from hpc_ops.quant.routes.weights.launches import UNIT, Factors, Kernel, Split
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import ceil_div

# For each tile of tokens, a warp's rows and a block's most warps, as csrc/quant/weights/direct.cu
# has them.
_WARPS = {8: (16, 16), 16: (32, 16), 32: (32, 8)}
_MOST_BLOCKS = 2**31 - 1


def kernels(card: Card, factors: Factors) -> Iterator[Kernel]:
    m, n, k = factors.problem[:3]
    units = ceil_div(k, UNIT)
    for tokens, (warp_rows, most_warps) in _WARPS.items():
        if tokens > 8 and m <= tokens // 2:
            break
        # No more turns than shorten the longest.
        for turns in {ceil_div(units, ceil_div(units, most)) for most in (1, 2, 4, 8, most_warps)}:
            teams = min(max(4 // turns, 1), ceil_div(n, warp_rows))
            cut = Cut(False, teams * warp_rows, tokens, 1, 1)
            split = Split(cut, turns)
            blocks = ceil_div(m, tokens) * ceil_div(n, cut.tile_rows)
            if blocks <= _MOST_BLOCKS:
                time = direct_time(card, factors, cut, turns, blocks, teams * turns)
                shared_bytes = turns * cut.staging_bytes()[0]
                yield Kernel(time, "direct", str(split), (split,), shared_bytes)
