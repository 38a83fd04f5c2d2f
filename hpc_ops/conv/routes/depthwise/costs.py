"""The form of every depthwise kernel's model of its time, and how blocks share out its work."""

from operator import mul

from hpc_ops.conv.routes.depthwise.task import FILTER, Task
from hpc_ops.gemm.routes.concurrency import overlapped
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import ceil_div

Terms = tuple[float, ...]
# Microseconds for each term of `estimate`, fitted to measurements on an H100.
Rates = tuple[Terms, Terms, Terms, Terms]

# As a number of waves, this gives each block a single job.
ALL_WAVES = 2**20
_SHARPNESS = 5
_REGISTERS, _MOST_BLOCKS, _RESERVED_SHARED_BYTES = 65536, 32, 1024


def resident_blocks(card: Card, threads: int, registers: int, shared_bytes: int) -> int:
    """On one multiprocessor, each of whose quarters has its own registers."""
    warps = _REGISTERS // 4 // (32 * registers) * 4
    room = (card.shared_bytes + _RESERVED_SHARED_BYTES) // (shared_bytes + _RESERVED_SHARED_BYTES)
    return min(warps * 32 // threads, room, _MOST_BLOCKS)


def parts_for(card: Card, jobs: int, groups: int, blocks: int) -> int:
    """How many blocks share each group's jobs, with about `blocks` for each multiprocessor."""
    return ceil_div(jobs, ceil_div(jobs, max(blocks * card.multiprocessors // groups, 1)))


def estimate(
    rates: Rates, task: Task, parts: int, busy: Terms, waiting: Terms, moving: Terms
) -> float:
    """Instructions, latency and memory traffic overlap, though not fully.

    The terms of `moving` are multiples of the bytes that the task must move.
    """
    launch, finish, part, partials = rates[0]
    if task.work != FILTER:
        launch += finish + parts * (part + partials * task.filters * (task.taps + 1) * 1e-6)
    memory = sum(map(mul, rates[3], moving)) * task.moved_bytes * 1e-6
    times = sum(map(mul, rates[1], busy)), sum(map(mul, rates[2], waiting)), memory
    return launch + overlapped(_SHARPNESS, *times)
