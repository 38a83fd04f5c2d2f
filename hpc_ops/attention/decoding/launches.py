"""What the decoding kernels of csrc/attention/decode are launched for, and with."""

import secrets
from typing import Any, NamedTuple

import torch

from hpc_ops.attention.problem import FAR, Band, Size
from hpc_ops.runtime import allocation
from hpc_ops.runtime.layout import ceil_div
from hpc_ops.runtime.library import launch

TILE_ROWS, STEP_KEYS = 16, 16
_DEPTHS = (64, 128, 256)
_TOKEN = secrets.randbits(62) | 2**62 | 2**31

FULL = None, 0, False
NOTHING_APPENDED = (None, 0, 0, 0), (None, 0, 0, 0), 0


class Work(NamedTuple):
    """A step at its largest: only the device knows the lengths."""

    size: Size
    itemsize: int
    depth: int  # That the kernel is compiled for.
    rows: int  # Of a tile.
    row_tiles: int
    key_heads: int
    seen: int  # The keys that a tile reads of each key head.

    @classmethod
    def of(cls, size: Size, itemsize: int, band: Band) -> "Work":
        depth = min(depth for depth in _DEPTHS if depth >= max(size.depth, size.value_depth))
        tiles = min(packed_rows(size), TILE_ROWS), ceil_div(packed_rows(size), TILE_ROWS)
        seen = max(min(size.keys, band.left + size.queries + STEP_KEYS), 1)
        return cls(size, itemsize, depth, *tiles, size.batch * size.kv_heads, seen)

    def rounds(self, warps: int) -> int:
        """Of one key head."""
        return ceil_div(self.seen, warps * STEP_KEYS)

    def mail_words(self, hands: int) -> int:
        return self.row_tiles * hands * (hands > 1) * self.rows * 2 * self.depth


class DecodeShape(NamedTuple):
    """Fills a `DecodeShape`."""

    depth: int
    warps: int
    stages: int
    shared_bytes: int
    row_tiles: int
    hands: int
    mergers: int = 0
    start_cost: int = 0
    team: int = 1
    prefetched: int = 0


class DecodeLaunch(NamedTuple):
    kernel: str
    shape: DecodeShape
    workspace_words: int = 0

    @property
    def needs_dense_rows(self) -> bool:
        return self.kernel == "attention_decode_streamed"

    def __str__(self) -> str:
        kind = self.kernel.removeprefix("attention_decode").lstrip("_")
        return f"{kind}{self.shape.warps}x{self.shape.stages}/{self.shape.hands}"

    def decode(self, device: int, call: tuple[Any, ...]) -> None:
        """`call` fills a `DecodeCall`."""
        words = self.workspace_words
        workspace = allocation.scratch(device, words, torch.int64) if words else None
        launch(self.kernel, device, call, self.shape, (workspace, _TOKEN))


def packed_rows(size: Size) -> int:
    """The rows that share a key head."""
    return size.heads // size.kv_heads * size.queries


def is_countable(size: Size) -> bool:
    """Whether the kernel's 32 bits can count the rows, and the rounds of any launch."""
    rounds = size.batch * size.kv_heads * (size.keys // STEP_KEYS + 4)
    return max(size.keys, packed_rows(size)) < FAR and rounds < FAR
