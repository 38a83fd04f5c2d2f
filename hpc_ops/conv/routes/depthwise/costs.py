"""What the models of all depthwise kernels share."""

from hpc_ops.conv.routes.depthwise.task import FILTER, Task
from hpc_ops.runtime.cards import Card

LAUNCH_US = 2.0
BYTES_PER_US = 2_850_000
CYCLES_PER_US = 1850
_REGISTERS, _MOST_BLOCKS, _RESERVED_SHARED_BYTES = 65536, 32, 1024


def resident_blocks(card: Card, threads: int, registers: int, shared_bytes: int) -> int:
    """On one multiprocessor, each of whose quarters has its own registers."""
    warps = _REGISTERS // 4 // (32 * registers) * 4
    room = (card.shared_bytes + _RESERVED_SHARED_BYTES) // (shared_bytes + _RESERVED_SHARED_BYTES)
    return min(warps * 32 // threads, room, _MOST_BLOCKS)


def finishing_time(task: Task, parts: int) -> float:
    if task.work == FILTER:
        return 0.0
    return 1.5 + parts / 150 + parts * task.filters * (task.taps + 1) / 400_000
