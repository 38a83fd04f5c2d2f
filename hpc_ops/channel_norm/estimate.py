"""A model of the time that a tiling takes."""

from math import log2
from typing import NamedTuple

from hpc_ops.channel_norm.tiling import FORWARD, Problem, Tiling
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import PACK_BYTES, ceil_div

_SECTOR_BYTES = 32


def microseconds(card: Card, problem: Problem, tiling: Tiling) -> float:
    return _microseconds(_Work.of(card, problem, tiling), _RATES)


def _span_and_edges(problem: Problem, tiling: Tiling) -> tuple[int, float]:
    view = problem.view
    run = view.width * problem.itemsize
    if not tiling.by_columns:
        along = tiling.depth * PACK_BYTES
        return along if along < run else run * tiling.channels, (run % PACK_BYTES != 0) / run
    piece, row = run * tiling.channels * tiling.fold, run * view.channels * tiling.fold
    span = piece * tiling.depth if piece == row else piece
    return span, ((piece | row) % PACK_BYTES != 0) / piece


class _Work(NamedTuple):
    """What a tiling asks of the card."""

    # In megabytes.
    once: float  # Of tensors that every plan moves.
    again: float  # Read a second time, for want of room in the ring.
    sums: float  # Through the workspace.
    span: float  # Bytes that a block moves from adjacent addresses.
    shared_sectors: float  # Written in part by another block, for each byte.
    edges: float  # Packs that are written piecemeal, for each byte.
    imbalance: float  # The busiest multiprocessor's share of the blocks, over an even one.
    in_flight: float  # Kilobytes that it has requested at a time.
    # Of the busiest multiprocessor: its blocks in turn, and their warps.
    waves: float
    warps: float
    # Of one thread.
    steps: float  # Of both ways, by operand.
    ragged_steps: float
    slots: float
    merges: float  # One after another.
    cluster: float
    split: float

    @staticmethod
    def of(card: Card, problem: Problem, tiling: Tiling) -> "_Work":
        view, operands = problem.view, problem.operands
        blocks, steps = problem.blocks(tiling), problem.steps(tiling)
        measures = not (problem.frozen and problem.kernel is FORWARD)
        cluster = tiling.parts if tiling.fused and measures else 1
        resident = problem.resident(card, tiling)
        multiprocessors = card.clusters(cluster) * cluster
        queued = ceil_div(blocks, multiprocessors)
        running = min(resident, queued)
        tensor = view.samples * view.runs * view.channels * view.width * problem.itemsize / 1e6
        kept = tiling.ring / steps if tiling.fused else 0
        again = 0 if problem.frozen else (1 - kept) * tensor * problem.kernel.operands
        span, edges = _span_and_edges(problem, tiling)
        slots = problem.pack if tiling.by_columns else 1
        team = max(min(tiling.threads // tiling.channels, 32), 1)
        cells = slots * tiling.lanes * tiling.depth / tiling.channels
        merges = cells / team + log2(team) + tiling.fused * log2(view.group * cluster)
        ragged = not tiling.by_columns and view.width % problem.pack != 0
        passes = 1 if problem.frozen else 2
        return _Work(
            once=tensor * (operands + 1),
            again=again,
            sums=problem.workspace_bytes(tiling) / 1e6,
            span=span,
            shared_sectors=(span % _SECTOR_BYTES != 0) / span,
            edges=edges,
            imbalance=queued * card.multiprocessors / blocks,
            in_flight=running * tiling.threads * min(steps, problem.kernel.ahead) * operands / 64,
            waves=ceil_div(queued, resident) * (1 if tiling.fused else passes),
            warps=queued * tiling.threads / 32,
            steps=steps * passes * (1 + operands),
            ragged_steps=ragged * steps * passes,
            slots=slots,
            merges=measures * merges,
            cluster=log2(cluster),
            split=measures and not tiling.fused,
        )


class _Rates(NamedTuple):
    """Microseconds for each unit of `_Work`, and sizes at which an effect sets in."""

    megabyte: float = 0.32
    reread_share: float = 0.34
    sum_megabyte: float = 7.6
    short_span: float = 21
    edge: float = 92
    shared_sector: float = 4.5
    imbalance: float = 0.16
    enough_in_flight: float = 9.3
    warp: float = 0.0082
    warp_slot: float = 0.021
    warp_step: float = 0.0022
    warp_ragged_step: float = 0.0078
    wave: float = 1
    wave_step: float = 0.013
    wave_merge: float = 0.035
    wave_cluster: float = 0.29
    split: float = 1.3
    launch: float = 2.2


# Fitted to the times of every tiling of about a hundred shapes, on an H100 and an H200.
_RATES = _Rates()


def _microseconds(work: _Work, rates: _Rates) -> float:
    megabytes = work.once + work.again * rates.reread_share
    waste = (rates.short_span / work.span) ** 2 + work.edges * rates.edge
    waste += work.shared_sectors * rates.shared_sector
    starved = 1 + (rates.enough_in_flight / work.in_flight) ** 2
    memory = rates.megabyte * megabytes * ((1 + waste) ** 2 * starved) ** 0.5
    memory *= 1 + rates.imbalance * (work.imbalance - 1)
    each_warp = rates.warp + rates.warp_slot * work.slots
    each_warp += rates.warp_step * work.steps + rates.warp_ragged_step * work.ragged_steps
    each_wave = rates.wave + rates.wave_step * work.steps + rates.wave_merge * work.merges
    each_wave += rates.wave_cluster * work.cluster
    # Moving data, issuing instructions and waiting overlap, though not perfectly.
    overlapped: float = (memory**2 + (work.warps * each_warp + work.waves * each_wave) ** 2) ** 0.5
    return rates.launch + overlapped + rates.split * work.split + rates.sum_megabyte * work.sums
