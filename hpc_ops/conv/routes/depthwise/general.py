"""A thread for each result, and a block for each tap's gradient: any sizes and strides."""

from collections.abc import Iterator

from torch import Tensor

from hpc_ops.conv.formats import NHWC
from hpc_ops.conv.routes.depthwise.costs import LAUNCH_US, finishing_time
from hpc_ops.conv.routes.depthwise.task import BOTH, FILTER, Kernel, Task
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import ceil_div

_WARPS = 8


def _any_strides(_: Tensor) -> bool:
    return True


def kernels(card: Card, task: Task) -> Iterator[Kernel]:
    if task.work == BOTH:
        return
    channels_last, parts = task.format == NHWC, 1
    time = LAUNCH_US + task.taps * 0.2 + task.target_elements * (task.taps + 6) / 1_000_000
    if task.work != FILTER:
        blocks = ceil_div(task.filters, 32 if channels_last else 1) * (task.taps + 1)
        lines = ceil_div(task.images * task.rows.target, _WARPS)
        parts = min(ceil_div(16 * card.multiprocessors, blocks), lines)
        time += finishing_time(task, parts)
    yield Kernel(time, "depthwise_general", "general", (channels_last,), parts, reads=_any_strides)
