"""`few_rows`: the Hopper kernel, which streams the large factor through the copy engine."""

from collections.abc import Iterator
from heapq import nsmallest
from typing import NamedTuple

import torch

from hpc_ops.gemm.operands import Layout, describe
from hpc_ops.gemm.problem import Offer, Problem, Product, Size
from hpc_ops.gemm.routes.few_rows.costs import streamed_time
from hpc_ops.gemm.routes.few_rows.cuts import Cut, resident_clusters, sides
from hpc_ops.gemm.routes.few_rows.views import View
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import ceil_div, next_power_of_two, round_up
from hpc_ops.runtime.library import launch
from hpc_ops.runtime.plans import Plan

_MOST_TOKENS = 512
_OFFERS = 6
# About what memory delivers between two kernels. More would slow the prior kernel's end.
_PREFETCHED_STEPS = 4
_NOTICE_STEPS = 10
# A smaller factor may well be wanted from L2 again.
_LEAST_EVICTED_ELEMENTS = 2**22
# These mirror csrc/gemm/few_rows/sm90/kernel.cuh.
_SQUARE = 64
_LINE_BYTES = 128
_BARRIER_BYTES = 1024
_MOST_STAGES = 12
_TOKENS_OF_OWN_INBOX = 32
# Two blocks of this size share a multiprocessor.
_HALF_SHARED_BYTES = 113 * 1024


class Flow(NamedTuple):
    """Fills a `Flow` of csrc/gemm/few_rows/sm90/few_rows.h."""

    stages: int
    prefetched: int
    notice: int
    evicts_large: bool
    evicts_thin: bool


class StreamedLaunch(NamedTuple):
    view: View
    x: Layout
    weight: Layout
    cut: Cut
    flow: Flow

    def __str__(self) -> str:
        return f"{self.cut}/stages{self.flow.stages}"

    def run(self, device: int, product: Product) -> None:
        view, x_layout, weight_layout, cut, flow = self
        x, weight = (product.x, x_layout), (product.weight, weight_layout)
        large, thin = (x, weight) if cut.swapped else (weight, x)
        output, partials = view.output(product), cut.partials(view.size, product.x)
        launch("gemm_few_rows", device, large, thin, output, partials, view.dtype_code, cut, flow)


def offers(card: Card, problem: Problem, view: View) -> Iterator[Offer]:
    batch, m, n, k = size = problem.size
    if not card.is_hopper or problem.dtype == torch.float32 or min(m, n) > _MOST_TOKENS:
        return
    x, weight = describe(*problem.x, (batch, m, k)), describe(*problem.weight, (batch, n, k))
    if x.copied_elements or weight.copied_elements:
        return
    swapped, rows, tokens = sides(size)
    large, thin = (x.layout, weight.layout) if swapped else (weight.layout, x.layout)
    evicts_large, evicts_thin = (
        batch * side * k >= _LEAST_EVICTED_ELEMENTS for side in (rows, tokens)
    )
    ranked = []
    for cut, blocks in _cuts(card, size, large.row_major).items():
        resident = resident_clusters(card, cut.cluster) * cut.cluster
        microseconds = streamed_time(size, cut, blocks, resident, large, thin, view.is_fp32_out)
        ranked.append((microseconds, cut, blocks > resident))
    for microseconds, cut, has_waves in nsmallest(_OFFERS, ranked):
        # In waves, one block's start and end hide behind another's loop.
        room = _HALF_SHARED_BYTES if has_waves and cut.tile_tokens <= 128 else card.shared_bytes
        stages, shared_bytes = _ring(cut, k, thin.row_major, room)
        if shared_bytes <= card.shared_bytes:
            flow = Flow(stages, _PREFETCHED_STEPS, _NOTICE_STEPS, evicts_large, evicts_thin)
            config = StreamedLaunch(view, x.layout, weight.layout, cut, flow)
            reason, workspace = f"modelled at {microseconds:.1f} us", 4 * cut.partial_sums(size)
            yield Offer(microseconds, Plan("few_rows", reason, config, workspace, shared_bytes))


def _cuts(card: Card, size: Size, large_k_major: bool) -> dict[Cut, int]:
    """Each cut with its number of blocks. K is split only as far as one wave holds."""
    swapped, rows, tokens = sides(size)
    steps, widest = ceil_div(size.k, _SQUARE), min(max(next_power_of_two(tokens), 8), 256)
    cuts = {}
    for tile_tokens in {widest, max(widest // 2, 8), max(widest // 4, 8)}:
        columns = size.batch * ceil_div(tokens, tile_tokens)
        for cluster in (1, 2, 3, 4, 8):
            if cluster > steps:
                break
            resident = resident_clusters(card, cluster)
            # The height at which the tiles just fill their last wave.
            waves = ceil_div(columns * ceil_div(rows, 2 * _SQUARE), resident)
            if waves > 1 and cluster > 1:
                break
            even = ceil_div(rows, max(waves * resident // columns, 1))
            even = min(round_up(max(even, min(rows, 32)), 8 if large_k_major else _SQUARE), 128)
            tall = {height for height in (_SQUARE, 2 * _SQUARE) if even < height < 2 * rows}
            for tile_rows in (even, *tall):
                tiles = columns * ceil_div(rows, tile_rows)
                if tile_rows <= max(even, _SQUARE):
                    cuts[Cut(swapped, tile_rows, tile_tokens, cluster, 1)] = tiles * cluster
                parts = min(resident // tiles, steps // (2 * cluster))
                if parts > 1 and steps >= 32 and cluster != 3:
                    cut = Cut(swapped, tile_rows, tile_tokens, cluster, parts)
                    cuts[cut] = tiles * cluster * parts
    return cuts


def _ring(cut: Cut, k: int, thin_k_major: bool, room: int) -> tuple[int, int]:
    """The stages that fit the room, and the block's shared memory with them."""
    thin_rows = cut.tile_tokens if thin_k_major else max(cut.tile_tokens, _SQUARE)
    stage = (cut.tile_rows + thin_rows) * _LINE_BYTES
    overhang = max(round_up(cut.tile_rows, _SQUARE) * _LINE_BYTES - stage, 0)
    tile, inbox = cut.staging_bytes()
    apart = inbox if cut.tile_tokens <= _TOKENS_OF_OWN_INBOX else 0
    steps = ceil_div(k, _SQUARE * cut.cluster * cut.parts)
    fitting = (room - _BARRIER_BYTES - apart - overhang) // stage
    stages = max(min(fitting, steps, _MOST_STAGES), 2)
    return stages, _BARRIER_BYTES + max(stages * stage + overhang + apart, tile + inbox)
