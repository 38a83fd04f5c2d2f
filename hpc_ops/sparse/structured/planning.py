"""The plans of a sparse product, ranked by their modelled microseconds on an H100."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from hpc_ops.gemm.routes.dense.tilings import Tiling
from hpc_ops.gemm.routes.few_rows.cuts import Cut, resident_clusters
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import ceil_div, next_power_of_two, round_up
from hpc_ops.runtime.planner import Planner
from hpc_ops.runtime.plans import Plan
from hpc_ops.sparse.structured.epilogue import NAME
from hpc_ops.sparse.structured.layout import SLAB_ROWS, STEP_BYTES

ALGORITHMS = "dense", "mma", "streamed", "wgmma"

# These mirror csrc/sparse/structured. A tile is channels by tokens.
_TILES = (128, 192), (128, 256), (256, 128)
_PORTABLE_TILES = (64, 16), (64, 64), (128, 128)
_FIXED_TILES_BYTES = 1024
_FIXED_STREAMED_BYTES = 2048
_BUFFER_PAIR_BYTES = 16384
_MOST_STAGES = 12
_TOKENS_OF_OWN_INBOX = 32
_TOKENS_OF_TWO_BLOCKS = 64

_CLUSTERS = (1, 1), (2, 1), (1, 2)
# Two blocks of this size share a multiprocessor.
_HALF_SHARED_BYTES = 113 * 1024
# The channels that are walked together, so that a wave of tiles shares L2.
_BAND_ROWS = 2048
# About what memory delivers between two kernels.
_PREFETCHED_BYTES = 2**22
# A smaller weight may well be wanted from L2 again.
_LEAST_EVICTED_BYTES = 2**23
# Fitted, as the other rates are. By the alignment of x's rows, and in bytes a microsecond.
_TOKEN_BYTES = {16: 182, 32: 164, 64: 164, 128: 128}
_CACHE_RATE = 11.8e6


class Kernel(NamedTuple):
    launcher: str
    # They follow the `Product` in the launcher's parameters.
    fields: tuple[Any, ...]
    label: str
    # Whether x is first copied into rows that start on cache lines.
    repacks: bool = False

    def __str__(self) -> str:
        return self.label + "/repacked" * self.repacks


class _Problem(NamedTuple):
    batch: int
    tokens: int
    rows: int
    steps: int
    # The values and the metadata of one row for one step.
    row_bytes: int
    has_many_weights: bool
    # What a row of x costs to load for one step, which is more if it straddles cache lines.
    token_bytes: float

    @property
    def weight_bytes(self) -> int:
        matrices = self.batch if self.has_many_weights else 1
        return matrices * self.rows * self.steps * self.row_bytes

    def stage_bytes(self, rows: int, tokens: int) -> int:
        return round_up(rows * self.row_bytes + tokens * STEP_BYTES, 1024)

    def tiles(self, rows: int, tokens: int) -> int:
        return self.batch * ceil_div(self.rows, rows) * ceil_div(self.tokens, tokens)

    def time(self, busy: float, blocks: int, block_bytes: float) -> float:
        """The multiprocessors, L2 and memory overlap, though not perfectly."""
        moved = self.batch * self.tokens * (self.steps * STEP_BYTES + 2 * self.rows)
        memory = (self.weight_bytes + moved) / 2.9e6
        # Straddling costs L2 more than it costs a multiprocessor.
        cache = blocks * block_bytes * self.token_bytes / STEP_BYTES / _CACHE_RATE
        return (busy**4 + memory**4 + cache**4) ** 0.25


class _Offer(NamedTuple):
    microseconds: float
    algorithm: str
    kernel: Kernel
    shared_bytes: int = 0


def _tiled(card: Card, problem: _Problem) -> Iterator[_Offer]:
    store_period = 8 if problem.steps >= 64 else 4 if problem.steps >= 32 else 2
    for rows, tokens in _TILES:
        stage, pair = problem.stage_bytes(rows, tokens), _BUFFER_PAIR_BYTES
        room = card.shared_bytes - _FIXED_TILES_BYTES
        stages = (room - pair) // stage
        pairs = min((room - stages * stage) // pair, 3)
        for down, across in _CLUSTERS:
            if problem.rows < rows * down or problem.tokens <= tokens * (across - 1):
                continue
            patches = problem.tiles(rows * down, tokens * across)
            waves = ceil_div(patches, card.clusters(down * across))
            clusters = min(patches, card.clusters(down * across))
            band = _BAND_ROWS // (rows * down)
            tiling = Tiling(rows, tokens, down, across, stages, clusters, band, 0, 1, problem.steps)
            x_bytes = min(tokens, problem.tokens) * problem.token_bytes
            loaded = rows * problem.row_bytes / across + x_bytes / down
            step = max(rows // SLAB_ROWS * (tokens + 34.9) / 1450, loaded / 108e3)
            busy = waves * (problem.steps * step + rows * tokens / 10.9e3)
            time = 2.81 + problem.time(busy, patches * down * across, problem.steps * loaded)
            kernel = Kernel("sparse24_tiles", (tiling, 2 * pairs, store_period), str(tiling))
            yield _Offer(time, "wgmma", kernel, _FIXED_TILES_BYTES + stages * stage + pairs * pair)


def _cuts(card: Card, problem: _Problem) -> Iterator[Cut]:
    """K is split only as far as the card holds all the blocks at once."""
    widest = min(max(next_power_of_two(problem.tokens), 16), 128)
    for tokens in dict.fromkeys(max(widest // share, 16) for share in (1, 2, 4)):
        for rows in (SLAB_ROWS, 2 * SLAB_ROWS)[: problem.rows // SLAB_ROWS]:
            for cluster in (1, 2, 3, 4, 8):
                room = resident_clusters(card, cluster) * (1 + (tokens <= _TOKENS_OF_TWO_BLOCKS))
                if cluster == 1 or (
                    cluster <= problem.steps and problem.tiles(rows, tokens) <= room
                ):
                    yield Cut(False, rows, tokens, cluster, 1)


def _streamed(card: Card, problem: _Problem) -> Iterator[_Offer]:
    for cut in _cuts(card, problem):
        _, rows, tokens, cluster, _ = cut
        blocks, steps = problem.tiles(rows, tokens) * cluster, ceil_div(problem.steps, cluster)
        turns = ceil_div(blocks, resident_clusters(card, cluster) * cluster)
        is_paired = tokens <= (_TOKENS_OF_TWO_BLOCKS if turns > 1 else _TOKENS_OF_OWN_INBOX)
        room = (_HALF_SHARED_BYTES if is_paired else card.shared_bytes) - _FIXED_STREAMED_BYTES
        stage, (tile, inbox) = problem.stage_bytes(rows, tokens), cut.staging_bytes()
        apart = inbox if tokens <= _TOKENS_OF_OWN_INBOX else 0
        stages = max(min((room - apart) // stage, steps, _MOST_STAGES), 2)
        shared_bytes = _FIXED_STREAMED_BYTES + max(max(stages * stage, tile) + apart, tile + inbox)
        ahead = min(ceil_div(_PREFETCHED_BYTES, blocks * rows * problem.row_bytes), _MOST_STAGES)
        evicts = problem.weight_bytes >= _LEAST_EVICTED_BYTES and problem.tokens <= tokens
        used = min(tokens, problem.tokens)
        loaded = rows * problem.row_bytes + used * problem.token_bytes
        step = max(rows // SLAB_ROWS * (tokens + 40.2) / 1640, loaded / 97.9e3)
        # Two blocks hide each other's latency.
        latency = 0.0907 * (ceil_div(turns, 2) if is_paired else turns)
        ending = turns * rows * used / 11.7e3 + (cluster > 1) * (0.546 + rows * used / 16.4e3)
        busy = steps * max(turns * step, latency)
        time = 1.86 + ending + problem.time(busy, blocks, steps * loaded)
        kernel = Kernel("sparse24_streamed", (cut, stages, ahead, evicts), str(cut))
        yield _Offer(time, "streamed", kernel, shared_bytes)


def _portable(card: Card, problem: _Problem) -> Iterator[_Offer]:
    for rows, tokens in _PORTABLE_TILES:
        blocks, used = problem.tiles(rows, tokens), min(tokens, problem.tokens)
        loaded = rows * problem.row_bytes + used * problem.token_bytes
        step = max(rows * tokens / 30e3, loaded / 70e3)
        busy = ceil_div(blocks, card.multiprocessors) * (problem.steps * step + rows * used / 8e3)
        time = 4 + problem.time(busy, blocks, problem.steps * loaded)
        kernel = Kernel("sparse24_portable", (tokens,), f"{tokens}tx{rows}")
        yield _Offer(time, "mma", kernel)


def _why_dense(dtype: torch.dtype, pattern: str, tf32: bool) -> str | None:
    if dtype != torch.float32:
        return None if pattern == "2:4" else "the sparse tensor cores take 1:2 only in fp32"
    if pattern != "1:2":
        return "the sparse tensor cores take fp32 only in the pattern 1:2"
    return None if tf32 else "the sparse tensor cores take fp32 only as TF32, which is not allowed"


def propose(
    card: Card,
    size: tuple[int, int, int, int],
    dtype: torch.dtype,
    pattern: str,
    has_many_weights: bool,
    tf32: bool,
    alignment: int,
) -> list[Plan]:
    """`alignment` is that of x's rows in bytes, or 0 if the kernels cannot read them."""
    if reason := _why_dense(dtype, pattern, tf32):
        return [Plan("dense", reason)]
    batch, m, n, k = size
    steps, row_bytes = ceil_div(k * dtype.itemsize, STEP_BYTES), 80 if dtype == torch.int8 else 72
    copying = 1.6 + batch * m * steps * STEP_BYTES / 1.5e6
    ways = [(False, _TOKEN_BYTES[alignment])] if alignment else []
    ways += [(True, STEP_BYTES)] if alignment < STEP_BYTES else []
    offers = []
    for repacks, token_bytes in ways:
        rows = round_up(n, SLAB_ROWS)
        problem = _Problem(batch, m, rows, steps, row_bytes, has_many_weights, token_bytes)
        for route in (_tiled, _streamed, _portable) if card.is_hopper else (_portable,):
            offers += [
                _Offer(time + repacks * copying, name, kernel._replace(repacks=repacks), shared)
                for time, name, kernel, shared in route(card, problem)
            ]
    # The model of `mma` is too rough to rank it among Hopper's kernels.
    offers.sort(key=lambda offer: (offer.algorithm == "mma", offer.microseconds))
    return [
        Plan(name, f"modelled at {time:.1f} us", kernel, shared_bytes=shared)
        for time, name, kernel, shared in offers
    ]


planner = Planner(NAME, propose)
