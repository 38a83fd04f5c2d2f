"""Plans the kernel for very few rows, which gated layers and the experts of a mixture share.

It is csrc/gemm/gated/streamed.cu. The figures are from an H100.
"""

from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import ceil_div

# A block's rows of x, and its rows of weights.
ROWS, WEIGHT_ROWS = 8, 16
_TURN_DEPTH = 128
_LAUNCH_US, _BLOCK_BYTES_PER_US = 2, 6.2e4


def least_time(k: int) -> float:
    """What a lone block takes. Beyond that, the kernel runs at the memory's full speed."""
    return _LAUNCH_US + 2 * WEIGHT_ROWS * k / _BLOCK_BYTES_PER_US


def warps(card: Card, weight_rows: int, k: int, *, grouped: bool) -> int:
    """A block's warps, where so many rows of weights are read in all."""
    turns = ceil_div(k, _TURN_DEPTH)
    blocks_each = weight_rows / WEIGHT_ROWS / card.multiprocessors
    if blocks_each <= 1:
        most = 16
    elif not grouped or blocks_each <= 3:
        most = 8
    else:
        # Every warp must first find its group, so it takes more turns, though not a long tail.
        most = min(max(4 if blocks_each <= 30 else 2, turns // 8), 8)
    return ceil_div(turns, ceil_div(turns, most))
