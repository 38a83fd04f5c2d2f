"""The Hopper kernel for few rows of the input, or few tiles: it splits K over a cluster."""

from collections.abc import Iterator

from hpc_ops.gemm.routes.few_rows.cuts import Cut, resident_clusters
from hpc_ops.gemm.routes.few_rows.streamed import Flow
from hpc_ops.quant.routes.eight.costs import few_rows_time, traits_of
from hpc_ops.quant.routes.eight.factors import STEP_DEPTH, STEPS_AHEAD, Factors, Kernel
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import ceil_div, round_up

ALGORITHM = "few_rows"

# About what memory delivers between two kernels. More would slow the prior kernel's end.
_PREFETCHED_STEPS = 4
_NOTICE_STEPS = 10
# A smaller factor may well be wanted from L2 again.
_LEAST_EVICTED_BYTES = 2**23
# These mirror csrc/quant/eight/sm90/few_rows.cu.
_GROUP_ROWS = 64
_MOST_ROWS = 128
_TOKENS = 8, 16, 32, 64, 96, 128, 160, 192
_MOST_STAGES = 12
_TOKENS_OF_OWN_INBOX = 32
_BARRIER_BYTES = 200
_ONES_BYTES = 1024
# Two blocks of this size share a multiprocessor, if they have few enough tokens.
_HALF_SHARED_BYTES = 113 * 1024
_TOKENS_OF_TWO_BLOCKS = 32


def kernels(card: Card, factors: Factors) -> list[Kernel]:
    m, n, k = factors.problem[:3]
    traits = traits_of(factors, has_strips=False)
    evicts = n * k >= _LEAST_EVICTED_BYTES and m <= _TOKENS[-1], False
    found = []
    for cut, blocks in dict(_cuts(card, m, n, traits.steps)).items():
        resident = resident_clusters(card, cut.cluster) * cut.cluster
        # In waves, one block's start and end hide behind another's loop.
        is_paired = blocks > resident and cut.tile_tokens <= _TOKENS_OF_TWO_BLOCKS
        room = _HALF_SHARED_BYTES if is_paired else card.shared_bytes
        stages, shared_bytes = _memory(factors, cut, room)
        time = few_rows_time(traits, cut, blocks, resident)
        flow = Flow(stages, _PREFETCHED_STEPS, _NOTICE_STEPS, *evicts)
        if shared_bytes <= card.shared_bytes:
            found.append(
                Kernel(
                    time, "eight_few_rows", (cut, flow), str(cut), shared_bytes, sums_weight=True
                )
            )
    return found


def _cuts(card: Card, m: int, n: int, steps: int) -> Iterator[tuple[Cut, int]]:
    """Each cut with its number of blocks. K is split only as far as one wave holds."""
    fewest = ceil_div(m, _TOKENS[-1])
    widths = (
        next(t for t in _TOKENS if t * count >= m) for count in (fewest, fewest + 1, 4 * fewest)
    )
    for tokens in dict.fromkeys(widths):
        columns = ceil_div(m, tokens)
        for cluster in (1, 2, 3, 4, 5, 8):
            resident = resident_clusters(card, cluster)
            waves = ceil_div(columns * ceil_div(n, _MOST_ROWS), resident)
            if cluster > steps or (waves > 1 and (cluster > 1 or columns > 1)):
                break
            # The height at which the tiles just fill their last wave.
            even = round_up(max(ceil_div(n, waves * resident // columns), min(n, 16)), 8)
            for rows in (even, _GROUP_ROWS) if even < _GROUP_ROWS < 2 * n else (even,):
                yield Cut(False, rows, tokens, cluster, 1), columns * ceil_div(n, rows) * cluster


def _memory(factors: Factors, cut: Cut, room: int) -> tuple[int, int]:
    """The stages that fit the room, and the block's shared memory with them."""
    rows, tokens = cut.tile_rows, cut.tile_tokens
    fixed = round_up(_ONES_BYTES + 12 * tokens + 16 * _MOST_ROWS + _BARRIER_BYTES, 1024)
    stage, scales = (rows + tokens) * STEP_DEPTH, factors.step_scale_bytes(tokens)
    fixed += STEPS_AHEAD * scales
    overhang = max(round_up(rows, _GROUP_ROWS) * STEP_DEPTH - stage, 0)
    tile, inbox = cut.staging_bytes()
    apart = inbox if tokens <= _TOKENS_OF_OWN_INBOX else 0
    fitting = (room - fixed - apart - overhang) // (stage + scales)
    steps = ceil_div(factors.problem.k, STEP_DEPTH * cut.cluster)
    stages = max(min(fitting, steps, _MOST_STAGES), 2)
    return stages, fixed + max(stages * stage + overhang + apart, tile + inbox) + stages * scales
