"""The shapes in which the decoding kernel of csrc/attention/decode is launched."""

import secrets
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpc_ops.attention.problem import FAR, Band, Heads, Size
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import PACK_BYTES, ceil_div
from hpc_ops.runtime.library import launch

TILE_ROWS, STEP_KEYS = 16, 16
# By compiled depth: the warps that a multiprocessor has registers for.
_RESIDENT_WARPS = {64: 16, 128: 12, 256: 8}
# What the card keeps for itself of each block's shared memory.
_RESERVED_BYTES = 1024
# Warps, stages and blocks on a multiprocessor. The first that fits is likely the fastest.
_BLOCKS = ((4, 2, 1), (4, 2, 2), (3, 2, 1), (2, 2, 2), (2, 2, 1), (1, 2, 1))
_RIVALS = 4
_TOKEN = secrets.randbits(62) | 2**62 | 2**31

NO_PAGES = None, 0, 0
FULL = None, 0, False
NOTHING_APPENDED = (None, 0, 0, 0), (None, 0, 0, 0), 0


class DecodeCall(NamedTuple):
    """Fills a `DecodeCall`."""

    q: Heads
    out: Heads
    lse: Tensor
    cache: tuple[Any, ...]
    appended: tuple[Any, ...]
    size: Size
    scoring: tuple[Any, ...]
    dtype: int


class DecodeShape(NamedTuple):
    """Fills a `DecodeShape`."""

    depth: int
    warps: int
    stages: int
    shared_bytes: int
    row_tiles: int
    hands: int
    mergers: int
    start_cost: int
    first_lead: int
    later_lead: int
    patience: int


class DecodeLaunch(NamedTuple):
    shape: DecodeShape
    workspace_words: int

    def __str__(self) -> str:
        return f"{self.shape.warps}x{self.shape.stages}/{self.shape.hands}"

    def decode(self, device: int, call: DecodeCall) -> None:
        workspace = call.lse.new_empty(self.workspace_words, dtype=torch.int64)
        launch("attention_decode", device, call, self.shape, (workspace, _TOKEN))


def packed_rows(size: Size) -> int:
    """The rows that share a key head."""
    return size.heads // size.kv_heads * size.queries


def is_countable(size: Size) -> bool:
    """Whether the kernel's 32 bits can count the rows, and the rounds of any launch."""
    rounds = size.batch * size.kv_heads * (size.keys // STEP_KEYS + 4)
    return max(size.keys, packed_rows(size)) < FAR and rounds < FAR


def launches(card: Card, size: Size, itemsize: int, band: Band) -> Iterator[DecodeLaunch]:
    """The likely fastest first. `size.keys` is the most that a sequence can have."""
    offered = 0
    for warps, stages, blocks in _BLOCKS:
        option = launch_of(card, size, itemsize, band, (warps, stages, blocks))
        needed = blocks * (option.shape.shared_bytes + _RESERVED_BYTES) - _RESERVED_BYTES
        if needed <= card.shared_bytes and offered < _RIVALS:
            offered += 1
            yield option


def launch_of(
    card: Card, size: Size, itemsize: int, band: Band, block: tuple[int, int, int]
) -> DecodeLaunch:
    warps, stages, blocks = block
    depth = min(depth for depth in _RESIDENT_WARPS if depth >= max(size.depth, size.value_depth))
    shared_bytes = (TILE_ROWS + warps * stages * 2 * STEP_KEYS) * (depth * itemsize + PACK_BYTES)
    rows, row_tiles = min(packed_rows(size), TILE_ROWS), ceil_div(packed_rows(size), TILE_ROWS)
    key_heads, hands = size.batch * size.kv_heads, blocks * card.multiprocessors // row_tiles
    seen = min(size.keys, band.left + size.queries + STEP_KEYS)
    # Only a hand that takes several key heads is slowed by starting on them.
    start_cost = int(key_heads > hands)
    hands = max(min(hands, key_heads * ceil_div(seen, warps * STEP_KEYS)), 1)
    # Mergers are of use only if they can wait beside the hands.
    resident = min((card.shared_bytes + _RESERVED_BYTES) // (shared_bytes + _RESERVED_BYTES), _RESIDENT_WARPS[depth] // warps)
    mergers = min(hands - 1, card.multiprocessors // row_tiles) * (resident > blocks or key_heads < hands)
    shape = DecodeShape(depth, warps, stages, shared_bytes, row_tiles, hands, mergers, start_cost, 2, 2, 4)
    return DecodeLaunch(shape, row_tiles * hands * (hands > 1) * rows * 2 * depth)
