"""The launches of the three decoding kernels, and which is likely the fastest."""

from collections.abc import Iterator
from functools import partial
from itertools import islice, product

from hpc_ops.attention.decoding import estimate
from hpc_ops.attention.decoding.launches import (
    STEP_KEYS,
    TILE_ROWS,
    DecodeLaunch,
    DecodeShape,
    Work,
)
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import PACK_BYTES, ceil_div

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
_RIVALS = 3
_TEAMS = (2, 4, 8, 16)
# With fewer, no GPC need have the 16 multiprocessors that the largest team may take.
_MULTIPROCESSORS_FOR_LARGE_TEAMS = 121
# Teams do not even out the lengths, which matters once a hand has many keys.
_MOST_TEAM_KEYS = 1024
# In rounds.
_LONG_SHARE = 64
# `RingHead` and kMaxStages of csrc/attention/decode/sm90/ring.cuh.
_RING_HEAD_BYTES, _MOST_STREAMED_STAGES = 192, 4


def launches(card: Card, work: Work, is_dense: bool) -> list[DecodeLaunch]:
    """The likely fastest first. `is_dense`: each 16 slots of the caches are one aligned run."""
    general = list(islice(dict.fromkeys(_general(card, work)), _RIVALS))
    if not card.is_hopper or work.itemsize != 2:
        return general
    rivals = general[0], *_teams(card, work), *(_streamed(card, work) if is_dense else ())
    return sorted(rivals, key=partial(estimate.microseconds, card, work)) + general[1:]


def _ring_bytes(work: Work, warps: int, stages: int) -> int:
    return (TILE_ROWS + warps * stages * 2 * STEP_KEYS) * (work.depth * work.itemsize + PACK_BYTES)


def _room(card: Card, blocks: int) -> int:
    """The shared memory for each of so many blocks on a multiprocessor."""
    return (card.shared_bytes + _RESERVED_BYTES) // blocks - _RESERVED_BYTES


def _hands(card: Card, work: Work, warps: int, blocks: int) -> int:
    places = blocks * card.multiprocessors // work.row_tiles
    return max(min(places, work.key_heads * work.rounds(warps)), 1)


def _general(card: Card, work: Work) -> Iterator[DecodeLaunch]:
    """The likely fastest first."""
    size, itemsize, depth, rows, row_tiles, key_heads, seen = work
    places = card.multiprocessors // row_tiles
    are_few, is_narrow = key_heads <= places, depth * itemsize == 256
    order: tuple[tuple[int, int, int], ...]
    if are_few:
        is_little = key_heads * seen <= 256 * places and rows <= 8 and is_narrow
        order = _FOR_LITTLE_WORK if is_little else _FOR_FEW_HEADS
    else:
        order = _FOR_LONG_HEADS if seen >= 1024 and depth >= 128 else _FOR_SHORT_HEADS
    for warps, stages, blocks in order + _FOR_LARGE_ROWS:
        if (shared := _ring_bytes(work, warps, stages)) > _room(card, blocks):
            continue
        hands = _hands(card, work, warps, blocks)
        most_sums = min(hands // size.kv_heads, work.rounds(warps)) * rows * depth
        mergers = min(hands - 1, places) * (are_few or most_sums > _MOST_SUMS_TO_MERGE)
        # Only a hand that takes several key heads is slowed by starting on them.
        start_cost = int(key_heads > hands)
        shape = DecodeShape(depth, warps, stages, shared, row_tiles, hands, mergers, start_cost)
        yield DecodeLaunch("attention_decode", shape, work.mail_words(hands))


def _teams(card: Card, work: Work) -> Iterator[DecodeLaunch]:
    sizes = _TEAMS if card.multiprocessors >= _MULTIPROCESSORS_FOR_LARGE_TEAMS else _TEAMS[:-1]
    for team, warps in product(sizes if work.row_tiles == 1 else (), (4, 8)):
        hands = work.key_heads * team
        # A barrier, and 32 bytes for each four sums.
        shared = _ring_bytes(work, warps, 2) + 16 + (work.rows * work.depth // 4 + team) * 32
        fits = hands <= estimate.usable_multiprocessors(card, team) and shared <= card.shared_bytes
        is_busy = team == sizes[0] or team < 2 * work.rounds(warps)
        if fits and is_busy and work.seen <= team * _MOST_TEAM_KEYS:
            shape = DecodeShape(work.depth, warps, 2, shared, 1, hands, team=team)
            yield DecodeLaunch("attention_decode_teams", shape)


def _streamed(card: Card, work: Work) -> Iterator[DecodeLaunch]:
    size, itemsize, depth, rows, row_tiles, *_ = work
    if size.depth % 16 or size.value_depth % 16 or 2 * size.depth < depth:
        return
    warps = 4 if depth == 256 else 8
    keys = warps * STEP_KEYS * (size.depth + size.value_depth) * itemsize + 16 * PACK_BYTES
    stage = max(keys + rows * (depth * itemsize + PACK_BYTES), warps * rows * (depth + 8) * 4)
    rest = _RING_HEAD_BYTES + 4 * size.batch
    stages = min((card.shared_bytes - rest) // stage, _MOST_STREAMED_STAGES)
    if stages >= 2:
        # Two blocks on one multiprocessor would each get half of its share of memory's speed.
        shared = max(stages * stage + rest, _room(card, 2) + PACK_BYTES)
        hands = _hands(card, work, warps, 1)
        each = ceil_div(work.key_heads, hands)
        # Long, whole key heads are read a percent faster than cut ones, even by a few hands less.
        if work.key_heads % each == 0 and work.key_heads // each >= 0.95 * hands:
            hands = work.key_heads // each if each * work.rounds(warps) >= _LONG_SHARE else hands
        shape = DecodeShape(depth, warps, stages, shared, row_tiles, hands, prefetched=1)
        yield DecodeLaunch("attention_decode_streamed", shape, work.mail_words(hands))
