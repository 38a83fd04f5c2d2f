"""The compiled tiles, in the order of csrc/gemm/pipelined/tiles.cuh."""

from typing import NamedTuple

from hpc_ops.runtime.layout import PACK_BYTES, ceil_div

QUAD = 4
_WARP_SIZE = 32
_MAX_CLUSTER = 8


class Tile(NamedTuple):
    """Mirrors a `Cut` of csrc/tile/sm80/shape.cuh."""

    rows: int
    columns: int
    depth: int
    warps_m: int
    warps_n: int
    warps_k: int
    stages: int
    blocks: int
    any_alignment: bool = True

    @property
    def is_large(self) -> bool:
        return self.rows * self.columns > 64 * 64

    def shared_bytes(self, itemsize: int, depth: int, cluster: int) -> int:
        """As `Shape::shared_bytes` works it out."""
        rows, columns, step, warps_m, warps_n, warps_k, stages, _, any_alignment = self
        spare = any_alignment * PACK_BYTES * (max(rows, step) + max(columns, step))
        ring = min(stages, ceil_div(depth, step)) * ((rows + columns) * step * itemsize + spare)
        sums = 4 * warps_k * rows * (columns + QUAD)
        if cluster == 1:
            return max(ring, sums)
        warps = warps_m * warps_n * warps_k
        passes = ceil_div(rows * columns, warps * _WARP_SIZE * QUAD)
        return max(ring, sums) + 128 + max(warps, _MAX_CLUSTER) * passes * _WARP_SIZE * PACK_BYTES


HALF_TILES = (
    Tile(16, 16, 128, 1, 1, 8, 6, 2),
    Tile(32, 32, 32, 2, 2, 1, 4, 4),
    Tile(32, 32, 128, 2, 1, 4, 4, 2),
    Tile(16, 64, 128, 1, 2, 4, 4, 2),
    Tile(64, 16, 128, 2, 1, 4, 4, 2),
    Tile(32, 64, 64, 1, 2, 2, 4, 3),
    Tile(64, 32, 64, 2, 1, 2, 4, 3),
    Tile(64, 64, 64, 2, 2, 2, 4, 2),
    Tile(64, 128, 16, 2, 2, 1, 4, 4),
    Tile(64, 128, 32, 2, 2, 1, 4, 3),
    Tile(128, 128, 64, 2, 4, 1, 2, 2),
    Tile(128, 128, 64, 2, 2, 1, 3, 2, False),
)
FLOAT_TILES = (
    Tile(16, 16, 128, 1, 1, 8, 4, 2),
    Tile(32, 32, 32, 2, 2, 2, 6, 2),
    Tile(64, 64, 32, 2, 2, 1, 4, 2),
    Tile(128, 64, 32, 2, 2, 1, 4, 2, False),
)
