"""The plans of a sparse product, ranked by their modelled microseconds on an H100."""

from collections.abc import Iterator
from operator import itemgetter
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


class Kernel(NamedTuple):
    launcher: str
    # They follow the `Product` in the launcher's parameters.
    fields: tuple[Any, ...]
    label: str

    def __str__(self) -> str:
        return self.label


class _Problem(NamedTuple):
    batch: int
    tokens: int
    rows: int
    steps: int
    # The values and the metadata of one row for one step.
    row_bytes: int
    has_many_weights: bool

    @property
    def weight_bytes(self) -> int:
        matrices = self.batch if self.has_many_weights else 1
        return matrices * self.rows * self.steps * self.row_bytes

    def stage_bytes(self, rows: int, tokens: int) -> int:
        return round_up(rows * self.row_bytes + tokens * STEP_BYTES, 1024)

    def tiles(self, rows: int, tokens: int) -> int:
        return self.batch * ceil_div(self.rows, rows) * ceil_div(self.tokens, tokens)

    def memory_time(self) -> float:
        moved = self.batch * self.tokens * (self.steps * STEP_BYTES + 2 * self.rows)
        return (self.weight_bytes + moved) / 2.9e6


Offer = tuple[float, Plan]


def _offer(time: float, algorithm: str, kernel: Kernel, shared_bytes: int = 0) -> Offer:
    return time, Plan(algorithm, f"modelled at {time:.1f} us", kernel, shared_bytes=shared_bytes)


def _step_time(rows: int, tokens: int, loaded_bytes: float) -> float:
    """The slower of the tensor cores' reading of shared memory, and its filling."""
    return max(rows // SLAB_ROWS * (tokens + 40) / 1650, loaded_bytes / 88e3)


def _tiled(card: Card, problem: _Problem) -> Iterator[Offer]:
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
            loaded = rows * problem.row_bytes / across + tokens * STEP_BYTES / down
            tile_time = problem.steps * _step_time(rows, tokens, loaded) + rows * tokens / 16e3
            time = 3 + max(waves * tile_time, problem.memory_time())
            kernel = Kernel("sparse24_tiles", (tiling, 2 * pairs), str(tiling))
            yield _offer(time, "wgmma", kernel, _FIXED_TILES_BYTES + stages * stage + pairs * pair)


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


def _streamed(card: Card, problem: _Problem) -> Iterator[Offer]:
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
        busy = turns * (steps * _step_time(rows, tokens, stage) + rows * tokens / 8e3)
        time = 2.5 + 0.7 * (cluster > 1) + max(busy, problem.memory_time()) + 0.05 * busy
        kernel = Kernel("sparse24_streamed", (cut, stages, ahead, evicts), str(cut))
        yield _offer(time, "streamed", kernel, shared_bytes)


def _portable(card: Card, problem: _Problem) -> Iterator[Offer]:
    for rows, tokens in _PORTABLE_TILES:
        turns = ceil_div(problem.tiles(rows, tokens), card.multiprocessors)
        step = max(rows * tokens / 45e3, problem.stage_bytes(rows, tokens) / 40e3)
        time = 4 + max(turns * (problem.steps * step + rows * tokens / 8e3), problem.memory_time())
        kernel = Kernel("sparse24_portable", (tokens,), f"{tokens}tx{rows}")
        yield _offer(time, "mma", kernel)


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
) -> list[Plan]:
    if reason := _why_dense(dtype, pattern, tf32):
        return [Plan("dense", reason)]
    batch, m, n, k = size
    steps, row_bytes = ceil_div(k * dtype.itemsize, STEP_BYTES), 80 if dtype == torch.int8 else 72
    problem = _Problem(batch, m, round_up(n, SLAB_ROWS), steps, row_bytes, has_many_weights)
    hopper = [*_tiled(card, problem), *_streamed(card, problem)] if card.is_hopper else []
    ranked = sorted(hopper, key=itemgetter(0)) + sorted(_portable(card, problem), key=itemgetter(0))
    return [plan for _, plan in ranked]


planner = Planner(NAME, propose)
