"""The shapes in which the decoding kernel of csrc/attention/decode is launched."""

import secrets
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from hpc_ops.attention.problem import FAR, Band, Size
from hpc_ops.runtime import allocation
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import PACK_BYTES, ceil_div
from hpc_ops.runtime.library import launch

TILE_ROWS, STEP_KEYS = 16, 16
_DEPTHS = (64, 128, 256)
# What the card keeps for itself of each block's shared memory.
_RESERVED_BYTES = 1024
# Warps, stages and blocks on a multiprocessor. The first that fits is likely the fastest.
_FOR_FEW_HEADS = (8, 2, 1), (4, 2, 1)
_FOR_LITTLE_WORK = (4, 3, 1), *_FOR_FEW_HEADS
# Memory is fastest with few streams, but only other blocks can hide the ends of a key head.
_FOR_LONG_HEADS = (4, 2, 1), (4, 3, 2)
_FOR_SHORT_HEADS = (4, 2, 4), (4, 2, 3), (4, 2, 2), (4, 2, 1)
_FOR_LARGE_ROWS = (3, 2, 1), (2, 2, 1), (1, 2, 1)
# The sums that a hand merges by itself in about the time that mergers would cost.
_MOST_SUMS_TO_MERGE = 32768
_RIVALS = 4
_TOKEN = secrets.randbits(62) | 2**62 | 2**31

FULL = None, 0, False
NOTHING_APPENDED = (None, 0, 0, 0), (None, 0, 0, 0), 0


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
    team: int = 1
    prefetched: int = 0


class DecodeLaunch(NamedTuple):
    shape: DecodeShape
    workspace_words: int
    kernel: str = "attention_decode"

    def __str__(self) -> str:
        return f"{self.shape.warps}x{self.shape.stages}/{self.shape.hands}"

    def decode(self, device: int, call: tuple[Any, ...]) -> None:
        """`call` fills a `DecodeCall`."""
        words = self.workspace_words
        workspace = allocation.scratch(device, words, torch.int64) if words else None
        launch(self.kernel, device, call, self.shape, (workspace, _TOKEN, None))


def packed_rows(size: Size) -> int:
    """The rows that share a key head."""
    return size.heads // size.kv_heads * size.queries


def is_countable(size: Size) -> bool:
    """Whether the kernel's 32 bits can count the rows, and the rounds of any launch."""
    rounds = size.batch * size.kv_heads * (size.keys // STEP_KEYS + 4)
    return max(size.keys, packed_rows(size)) < FAR and rounds < FAR


def launches(card: Card, size: Size, itemsize: int, band: Band) -> Iterator[DecodeLaunch]:
    """The likely fastest first. `size.keys` is the most that a sequence can have."""
    depth = min(depth for depth in _DEPTHS if depth >= max(size.depth, size.value_depth))
    rows, row_tiles = min(packed_rows(size), TILE_ROWS), ceil_div(packed_rows(size), TILE_ROWS)
    key_heads, places = size.batch * size.kv_heads, card.multiprocessors // row_tiles
    seen = min(size.keys, band.left + size.queries + STEP_KEYS)
    are_few, is_narrow = key_heads <= places, depth * itemsize == 256
    order: tuple[tuple[int, int, int], ...]
    if are_few:
        is_little = key_heads * seen <= 256 * places and rows <= 8 and is_narrow
        order = _FOR_LITTLE_WORK if is_little else _FOR_FEW_HEADS
    else:
        order = _FOR_LONG_HEADS if seen >= 1024 and depth >= 128 else _FOR_SHORT_HEADS

    offered: set[str] = set()
    for warps, stages, blocks in order + _FOR_LARGE_ROWS:
        shared = (TILE_ROWS + warps * stages * 2 * STEP_KEYS) * (depth * itemsize + PACK_BYTES)
        if blocks * (shared + _RESERVED_BYTES) > card.shared_bytes + _RESERVED_BYTES:
            continue
        rounds = ceil_div(seen, warps * STEP_KEYS)
        hands = max(min(blocks * card.multiprocessors // row_tiles, key_heads * rounds), 1)
        most_sums = min(hands // size.kv_heads, rounds) * rows * depth
        mergers = min(hands - 1, places) * (are_few or most_sums > _MOST_SUMS_TO_MERGE)
        # Only a hand that takes several key heads is slowed by starting on them.
        start_cost = int(key_heads > hands)
        shape = DecodeShape(depth, warps, stages, shared, row_tiles, hands, mergers, start_cost)
        option = DecodeLaunch(shape, row_tiles * hands * (hands > 1) * rows * 2 * depth)
        if str(option) not in offered and len(offered) < _RIVALS:
            offered.add(str(option))
            yield option
