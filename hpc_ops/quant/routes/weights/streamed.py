"""`weights_streamed`: Hopper's kernel for few tokens, which may split K."""

from collections.abc import Iterator
from typing import NamedTuple

from hpc_ops.gemm.routes.few_rows.cuts import Cut, resident_clusters
from hpc_ops.quant.routes.weights.costs import streamed_time
from hpc_ops.quant.routes.weights.launches import UNIT, Factors, Kernel
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import ceil_div, next_power_of_two, round_up

_MOST_TOKENS = 2048
_PREFETCHED_BYTES = 64 * 1024
_BYTES_IN_FLIGHT = 84 * 1024
_NOTICE_UNITS = 8
# A smaller weight may well be wanted from L2 again.
_LEAST_EVICTED_BYTES = 2**22
# These mirror csrc/quant/weights/sm90/{streamed,rings}.cuh.
_GROUP_ROWS = 64
_LINE_BYTES = 128
_BARRIER_BYTES = 1024
_MOST_STAGES = 12
_TOKENS_OF_OWN_INBOX = 32


class Flow(NamedTuple):
    """Fills a `Flow` of csrc/quant/weights/sm90/products.h."""

    weight_stages: int
    x_stages: int
    prefetched: int
    notice: int
    evicts: bool


def kernels(card: Card, factors: Factors) -> Iterator[Kernel]:
    m, n, k = factors.problem[:3]
    if m > _MOST_TOKENS:
        return
    lines = ceil_div(k, UNIT << factors.is_int4)
    widest = min(max(next_power_of_two(m), 16 if factors.is_fine else 8), 128)
    for tokens in {widest, max(widest // 2, min(widest, 16)), *[64] * (widest == 32)}:
        for scales_sums in (False, True):
            if (factors.is_fine or tokens > 64) if scales_sums else tokens in (8, 32):
                continue
            groups = 2 if tokens * (1 + scales_sums) > 64 else 4
            for cluster in (1, 2, 3, 4, 8):
                resident, columns = resident_clusters(card, cluster), ceil_div(m, tokens)
                for turns in (1, 2, 4):
                    if turns > groups or ceil_div(lines, turns) < cluster or turns > lines:
                        break
                    # The height at which the tiles just fill their last wave.
                    waves = ceil_div(columns * ceil_div(n, groups // turns * _GROUP_ROWS), resident)
                    if waves > 1 and cluster > 1:
                        break
                    rows = ceil_div(n, max(waves * resident // columns, 1))
                    rows = min(round_up(max(rows, min(n, 16)), 8), groups // turns * _GROUP_ROWS)
                    cut = Cut(False, rows, tokens, cluster, 1)
                    yield from fitted(card, factors, cut, turns, scales_sums, card.shared_bytes)


def fitted(
    card: Card, factors: Factors, cut: Cut, turns: int, scales_sums: bool, room: int
) -> Iterator[Kernel]:
    """The kernel with the deepest rings that fit the room, if any do."""
    m, n, k = factors.problem[:3]
    line_units = 1 + factors.is_int4
    steps = ceil_div(k, UNIT * line_units * turns * cut.cluster)
    weight_stage, x_stage = turns * cut.tile_rows * _LINE_BYTES, turns * cut.tile_tokens * 2 * UNIT
    tile, inbox = cut.staging_bytes()
    apart = inbox if cut.tile_tokens <= _TOKENS_OF_OWN_INBOX else 0
    left = room - _BARRIER_BYTES - apart
    # The tokens and the scales queue behind the weight's loads, so its ring is no deeper than
    # memory's latency needs, and theirs reaches as far.
    weight_stages = min(_BYTES_IN_FLIGHT // weight_stage, _MOST_STAGES // line_units)
    weight_stages = min(weight_stages, left // (weight_stage + line_units * x_stage))
    weight_stages = min(max(weight_stages, 2), steps)
    x_stages = (left - weight_stages * weight_stage) // x_stage
    x_stages = max(
        min(x_stages, (weight_stages + 1) * line_units, steps * line_units, _MOST_STAGES), 2
    )
    x_bytes = max(x_stages * x_stage, _GROUP_ROWS * _LINE_BYTES)
    ring_bytes = weight_stages * weight_stage + x_bytes
    shared_bytes = _BARRIER_BYTES + max(ring_bytes + apart, turns * tile + inbox)
    if shared_bytes <= room:
        evicts = m <= cut.tile_tokens and n * k // line_units >= _LEAST_EVICTED_BYTES
        flow = Flow(
            weight_stages, x_stages, _PREFETCHED_BYTES // weight_stage, _NOTICE_UNITS, evicts
        )
        time = streamed_time(card, factors, cut, turns, scales_sums)
        label = f"{cut}/turns{turns}/{'sums' if scales_sums else 'weights'}"
        yield Kernel(time, "streamed", label, (cut, turns, scales_sums, flow), shared_bytes)
