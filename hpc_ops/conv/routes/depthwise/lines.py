"""Short filters in one dimension, along rows that are contiguous."""

from collections.abc import Iterator

from torch import Tensor

from hpc_ops.conv.formats import NCHW
from hpc_ops.conv.routes.depthwise.costs import Rates, estimate
from hpc_ops.conv.routes.depthwise.task import BOTH, CORRELATE, Kernel, Task
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import PACK_BYTES, ceil_div

_MOST_TAPS = 9
_RESIDENT_WARPS = 24
_RATES: Rates = ((1.56, 2.54, 0.0449, 0.0), (0.0495, 0.0144, 0.0431), (0.0, 0.813), (0.31, 0.0484))


def _has_dense_rows(tensor: Tensor) -> bool:
    return tensor.stride(3) == 1


def microseconds(card: Card, task: Task, tiling: tuple[int, ...]) -> float:
    _, part_packs, parts = tiling
    warps, rounds = ceil_div(task.filters * parts, card.multiprocessors), part_packs / 32
    products = task.taps * (1 + (task.work == BOTH)) / 10
    waves = ceil_div(warps, _RESIDENT_WARPS)
    busy, waiting = (warps, warps * rounds, warps * rounds * products), (waves, waves * rounds)
    return estimate(_RATES, task, parts, busy, waiting, (1, task.work != CORRELATE))


def kernel(card: Card, task: Task, rounds: int) -> Kernel:
    """Each lane takes at most `rounds` packs."""
    length, size = task.columns.target, PACK_BYTES // task.itemsize
    aligned = length % size == 0 and not (task.work == CORRELATE and task.loose_gradient)
    row_packs = ceil_div(length + (0 if aligned else size - 1), size)
    all_rounds = ceil_div(task.images * row_packs, 32)
    rounds = ceil_div(all_rounds, ceil_div(all_rounds, rounds))
    parts = ceil_div(all_rounds, rounds)
    tiling = row_packs, rounds * 32, parts
    time = microseconds(card, task, tiling)
    return Kernel(time, "depthwise_lines", f"lines {rounds}", tiling, parts, reads=_has_dense_rows)


def kernels(card: Card, task: Task) -> Iterator[Kernel]:
    columns = task.columns
    plain = task.multiplier == columns.stride == columns.dilation == 1
    if task.format != NCHW or not (plain and task.is_line) or columns.taps > _MOST_TAPS:
        return
    if task.work != BOTH or columns.reads_all:
        yield from {kernel(card, task, rounds) for rounds in (1, 4, 8, 16)}
