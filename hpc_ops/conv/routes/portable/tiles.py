"""The compiled tiles, in the order of csrc/conv/implicit/tiles.cuh, and a model of their time.

The model is in microseconds, and was fitted to networks' layers and random ones on an H100.
"""

from typing import NamedTuple

from hpc_ops.conv.problem import WEIGHT_GRADIENT, Problem
from hpc_ops.gemm.routes.concurrency import overlapped
from hpc_ops.gemm.routes.pipelined.tiles import Tile
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import ceil_div

_HALF_IMAGE_TILES = (
    Tile(32, 32, 128, 2, 1, 4, 4, 2, False),
    Tile(64, 64, 64, 2, 2, 2, 4, 2, False),
    Tile(128, 16, 64, 4, 1, 1, 3, 4, False),
    Tile(128, 64, 32, 2, 2, 1, 4, 3, False),
    Tile(128, 128, 32, 2, 2, 1, 4, 2, False),
    Tile(32, 32, 32, 2, 2, 1, 4, 6, False),
)
_HALF_WEIGHT_TILES = (
    Tile(16, 64, 128, 1, 2, 4, 4, 2, False),
    Tile(64, 64, 64, 2, 2, 2, 4, 2, False),
    Tile(128, 128, 32, 2, 2, 1, 4, 2, False),
)
_FLOAT_TILES = (
    Tile(32, 32, 32, 2, 2, 2, 6, 2, False),
    Tile(64, 64, 32, 2, 2, 1, 4, 2, False),
    Tile(128, 64, 32, 2, 2, 1, 4, 2, False),
)
# The rows' offsets and the bias.
_TABLE_BYTES = 1536


class Costs(NamedTuple):
    """A block's time alone on a multiprocessor, and its share of the time of a full one."""

    alone: float
    alone_step: float
    shared: float
    shared_step: float


COSTS = {
    "half image": (
        Costs(1.0, 0.2, 0.3, 0.2),
        Costs(1.3, 0.3, 0.6, 0.2),
        Costs(1.3, 0.3, 0.3, 0.2),
        Costs(2.0, 0.2, 0.6, 0.17),
        Costs(4.0, 0.3, 1.5, 0.25),
        Costs(0.9, 0.15, 0.15, 0.05),
    ),
    "half weight": (Costs(1.0, 0.3, 0.3, 0.3), Costs(1.3, 0.3, 0.6, 0.2), Costs(4, 0.3, 1.5, 0.25)),
    "tf32 image": (Costs(1, 0.22, 0.3, 0.08), Costs(1.5, 0.3, 0.4, 0.2), Costs(2, 0.4, 0.7, 0.35)),
    "tf32 weight": (Costs(1, 0.22, 0.3, 0.1), Costs(1.5, 0.3, 0.4, 0.25), Costs(2, 0.4, 0.7, 0.4)),
    "fp32 image": (Costs(1, 0.4, 0.4, 0.15), Costs(1.5, 1.0, 0.5, 0.5), Costs(3, 1.0, 0.5, 0.95)),
    "fp32 weight": (Costs(1, 0.4, 0.4, 0.15), Costs(1.5, 1.0, 0.5, 0.5), Costs(3, 1.0, 0.5, 0.95)),
}
_LAUNCH, _CLUSTER, _CLUSTER_BLOCK, _BYTES_PER_US, _SHARPNESS = 1.3, 0.5, 0.05, 2_800_000, 2.0


def tiles_for(problem: Problem) -> tuple[Tile, ...]:
    if problem.dtype.itemsize == 4:
        return _FLOAT_TILES
    return _HALF_WEIGHT_TILES if problem.kind == WEIGHT_GRADIENT else _HALF_IMAGE_TILES


class Grid(NamedTuple):
    place: int
    tile: Tile
    clusters: int
    cluster: int
    # Of a block.
    steps: int

    def shared_bytes(self, itemsize: int) -> int:
        depth = self.steps * self.tile.depth
        return self.tile.shared_bytes(itemsize, depth, self.cluster) + _TABLE_BYTES

    def time(self, card: Card, problem: Problem, moved_bytes: int) -> float:
        use = "weight" if problem.kind == WEIGHT_GRADIENT else "image"
        costs = COSTS[f"{problem.precision} {use}"][self.place]
        blocks = ceil_div(self.clusters, card.clusters(self.cluster))
        alone = ceil_div(blocks, self.tile.blocks) * (costs.alone + self.steps * costs.alone_step)
        shared = blocks * (costs.shared + self.steps * costs.shared_step)
        time = _LAUNCH + overlapped(_SHARPNESS, alone, shared, moved_bytes / _BYTES_PER_US)
        return time + (self.cluster > 1) * (_CLUSTER * blocks + _CLUSTER_BLOCK * self.cluster)

    def __str__(self) -> str:
        return "{}x{}x{}".format(*self.tile) + f"/cluster{self.cluster}" * (self.cluster > 1)


def cluster_sizes(card: Card, tile: Tile) -> tuple[int, ...]:
    return (1,) if tile.is_large else card.cluster_sizes
