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
        Costs(0.591, 0.136, 0.88, 0.214),
        Costs(1.43, 0.157, 1.4, 0.222),
        Costs(1.56, 0.108, 0.536, 0.261),
        Costs(2.65, 0.193, 1.38, 0.213),
        Costs(4.2, 0.352, 2.85, 0.264),
        Costs(1.04, 0.07, 0.351, 0.0632),
    ),
    "half weight": (
        Costs(0.968, 0.119, 0.572, 0.352),
        Costs(1.05, 0.196, 0.839, 0.227),
        Costs(1.7, 0.278, 1.23, 0.3),
    ),
    "tf32 image": (
        Costs(0.742, 0.0939, 0.656, 0.156),
        Costs(1.94, 0.269, 0.887, 0.265),
        Costs(2.46, 0.33, 2.01, 0.468),
    ),
    "tf32 weight": (
        Costs(0.582, 0.145, 0.265, 0.156),
        Costs(1.23, 0.285, 0.516, 0.329),
        Costs(1.3, 0.432, 0.916, 0.457),
    ),
    "fp32 image": (
        Costs(0.916, 0.269, 0.678, 0.277),
        Costs(2.65, 0.686, 0.459, 0.694),
        Costs(3.72, 0.803, 1.15, 1.44),
    ),
    "fp32 weight": (
        Costs(0.518, 0.373, 0.328, 0.252),
        Costs(0.916, 0.823, 0.386, 0.715),
        Costs(1.37, 0.99, 0.408, 1.18),
    ),
}
_LAUNCH, _CLUSTER, _CLUSTER_BLOCK = 1.12, 0.375, 0.0351
_BYTES_PER_US, _SHARPNESS = 3_740_000, 2.08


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
