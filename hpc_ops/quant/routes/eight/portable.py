"""The INT8 kernel for every card from Ampere on."""

from typing import NamedTuple

from hpc_ops.gemm.routes.concurrency import overlapped
from hpc_ops.quant.routes.eight.factors import Factors, Kernel
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import ceil_div

ALGORITHM = "pipelined"

_BYTES_PER_US = 2_300_000


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps_k: int
    stages: int
    # A step's microseconds, for a lone block and for each of a multiprocessor's many.
    latency: float
    load: float
    # Those that the tile's end takes.
    end: float

    @property
    def shared_bytes(self) -> int:
        ring = self.stages * (self.rows + self.columns) * self.depth
        sums = 4 * self.warps_k * self.rows * (self.columns + 4)
        return max(ring, sums) + 12 * self.rows + 16 * self.columns


# As compiled in csrc/quant/eight/portable.cu.
_TILES = (
    Tile(16, 32, 256, 8, 6, 0.184, 0.184, 1.74),
    Tile(64, 64, 128, 2, 4, 0.274, 0.268, 2.35),
    Tile(128, 128, 64, 1, 4, 0.29, 0.292, 5.81),
)


def kernels(card: Card, factors: Factors) -> list[Kernel]:
    if not factors.is_integer:
        return []
    m, n, k = factors.problem[:3]
    memory = ((m + n) * k + m * n * factors.problem.out_dtype.itemsize) / _BYTES_PER_US
    found = []
    for index, tile in enumerate(_TILES):
        crowd = ceil_div(ceil_div(m, tile.rows) * ceil_div(n, tile.columns), card.multiprocessors)
        loop = ceil_div(k, tile.depth) * max(tile.latency, crowd * tile.load)
        time = 1.0 + overlapped(4, loop + ceil_div(crowd, 2) * tile.end, memory)
        label = f"{tile.rows}x{tile.columns}"
        found.append(Kernel(time, "eight_portable", (index,), label, tile.shared_bytes))
    return found
