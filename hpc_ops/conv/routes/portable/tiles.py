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
        Costs(0.306, 0.131, 0.883, 0.221),
        Costs(1.27, 0.181, 1.42, 0.224),
        Costs(1.48, 0.0569, 0.53, 0.303),
        Costs(2.43, 0.216, 1.45, 0.205),
        Costs(3.98, 0.36, 2.96, 0.26),
        Costs(0.893, 0.073, 0.365, 0.0627),
    ),
    "half weight": (
        Costs(0.871, 0.0676, 0.436, 0.411),
        Costs(0.867, 0.212, 0.816, 0.231),
        Costs(1.48, 0.297, 1.22, 0.299),
    ),
    "tf32 image": (
        Costs(0.572, 0.0839, 0.674, 0.168),
        Costs(1.98, 0.323, 0.749, 0.254),
        Costs(2.22, 0.456, 2.08, 0.432),
    ),
    "tf32 weight": (
        Costs(0.46, 0.156, 0.261, 0.162),
        Costs(1.22, 0.311, 0.522, 0.329),
        Costs(0.929, 0.507, 1.05, 0.431),
    ),
    "fp32 image": (
        Costs(0.58, 0.261, 0.728, 0.283),
        Costs(2.22, 0.766, 0.343, 0.69),
        Costs(3.11, 0.812, 1.53, 1.42),
    ),
    "fp32 weight": (
        Costs(0.34, 0.338, 0.323, 0.268),
        Costs(0.753, 0.82, 0.348, 0.723),
        Costs(1, 1.1, 0.399, 1.17),
    ),
}
_LAUNCH, _CLUSTER, _CLUSTER_BLOCK = 1.25, 0.365, 0.0241
_BYTES_PER_US, _SHARPNESS = 3_830_000, 2.1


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

    def time(self, card: Card, problem: Problem, moved_bytes: int, fill: float = 1) -> float:
        """`fill` is the mean block's share of `steps`."""
        use = "weight" if problem.kind == WEIGHT_GRADIENT else "image"
        costs = COSTS[f"{problem.precision} {use}"][self.place]
        blocks = ceil_div(self.clusters, card.clusters(self.cluster))
        waves = ceil_div(blocks, self.tile.blocks)
        alone = waves * costs.alone + max(1, waves * fill) * self.steps * costs.alone_step
        shared = blocks * (costs.shared + fill * self.steps * costs.shared_step)
        time = _LAUNCH + overlapped(_SHARPNESS, alone, shared, moved_bytes / _BYTES_PER_US)
        return time + (self.cluster > 1) * (_CLUSTER * blocks + _CLUSTER_BLOCK * self.cluster)

    def __str__(self) -> str:
        return "{}x{}x{}".format(*self.tile) + f"/cluster{self.cluster}" * (self.cluster > 1)


def cluster_sizes(card: Card, tile: Tile) -> tuple[int, ...]:
    return (1,) if tile.is_large else card.cluster_sizes
