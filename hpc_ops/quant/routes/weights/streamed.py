"""`weights_streamed`: Hopper's kernel for few tokens, which may split K."""

from collections.abc import Iterator
from typing import NamedTuple

from hpc_ops.gemm.routes.few_rows.cuts import Cut, resident_clusters
from hpc_ops.quant.routes.weights.costs import streamed_time
from hpc_ops.quant.routes.weights.launches import UNIT, Factors, Kernel, Split
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import ceil_div, round_up

_MOST_TOKENS = 2048
_PREFETCHED_BYTES = 28 * 1024
_BYTES_IN_FLIGHT = 64 * 1024
_NOTICE_UNITS = 8
# A smaller weight may well be wanted from L2 again.
_LEAST_EVICTED_BYTES = 2**22
# These mirror csrc/quant/weights/sm90/{streamed,rings}.cuh.
_GROUP_ROWS = 64
_LINE_BYTES = 128
_BARRIER_BYTES = 1024
_MOST_STAGES = 12
_TOKENS_OF_OWN_INBOX = 32
# For each tile of tokens, the parts of a unit whose sums are scaled: none if the weights are.
_COARSE_LOOPS = {8: 1, 16: 1, 32: 1, 64: 1, 96: 0, 128: 0}
_FINE_LOOPS = {8: 4, 16: 4, 64: 0, 96: 0, 128: 0}


class Flow(NamedTuple):
    """Fills a `Flow` of csrc/quant/weights/sm90/products.h."""

    weight_stages: int
    x_stages: int
    prefetched: int
    notice: int
    ordered: int
    evicts: bool


def kernels(card: Card, factors: Factors) -> Iterator[Kernel]:
    m, n, k = factors.problem[:3]
    if m > _MOST_TOKENS:
        return
    lines = ceil_div(k, UNIT << factors.is_int4)
    loops = _FINE_LOOPS if factors.is_fine else _COARSE_LOOPS
    widths = [tokens for tokens in loops if tokens < m] + [t for t in loops if t >= m][:1]
    for tokens in widths[-3:]:
        parts = loops[tokens]
        groups = 2 if tokens * (1 + parts) > 64 else 4
        for cluster in (1, 2, 3, 4, 8):
            resident, columns = resident_clusters(card, cluster), ceil_div(m, tokens)
            for turns in (1, 2, 4):
                if turns > groups or ceil_div(lines, turns) < cluster or turns > lines:
                    break
                tallest = groups // turns * _GROUP_ROWS
                waves = ceil_div(columns * ceil_div(n, tallest), resident)
                if waves > 1 and cluster > 1:
                    break
                # The tiles just fill their last wave.
                row_tiles = min(waves * resident // columns, ceil_div(n, 16))
                cut = Cut(False, round_up(ceil_div(n, row_tiles), 8), tokens, cluster, 1)
                yield from fitted(card, factors, Split(cut, turns), parts)


def fitted(card: Card, factors: Factors, split: Split, parts: int) -> Iterator[Kernel]:
    """The kernel with its rings sized, if they fit."""
    m, n, k = factors.problem[:3]
    cut, turns = split
    line_units = 1 + factors.is_int4
    steps = ceil_div(k, UNIT * line_units * turns * cut.cluster)
    step_stages = line_units * (1 if parts else 2)
    weight_stage = turns * cut.tile_rows * _LINE_BYTES
    x_stage = turns * cut.tile_tokens * 2 * UNIT * line_units // step_stages
    tile, inbox = cut.staging_bytes()
    apart = inbox if cut.tile_tokens <= _TOKENS_OF_OWN_INBOX else 0
    room = card.shared_bytes - _BARRIER_BYTES - apart
    # The tokens and the scales queue behind the weight's loads, so its ring is no deeper than
    # memory's latency needs, and theirs reaches as far.
    weight_stages = min(max(_BYTES_IN_FLIGHT // weight_stage, 3), 6 // line_units, steps)
    if weight_stages * weight_stage + 2 * step_stages * x_stage > room:
        weight_stages = min(weight_stages, 2)
    fitting = (room - weight_stages * weight_stage) // x_stage
    x_stages = max(min(fitting, min(weight_stages + 1, steps) * step_stages, _MOST_STAGES), 2)
    ring_bytes = weight_stages * weight_stage + max(x_stages * x_stage, _GROUP_ROWS * _LINE_BYTES)
    shared_bytes = _BARRIER_BYTES + max(ring_bytes + apart, turns * tile + inbox)
    if shared_bytes <= card.shared_bytes:
        evicts = m <= cut.tile_tokens and n * k // line_units >= _LEAST_EVICTED_BYTES
        prefetched = max(_PREFETCHED_BYTES // weight_stage, 1)
        # One thread cannot keep up with short tiles, and two must stay within a lap of each other.
        ordered = min(weight_stages if cut.tile_rows > _GROUP_ROWS else 1, x_stages // step_stages)
        flow = Flow(weight_stages, x_stages, prefetched, _NOTICE_UNITS, ordered, evicts)
        time = streamed_time(card, factors, cut, turns, parts)
        yield Kernel(time, "streamed", str(split), (split, parts, flow), shared_bytes)
