"""What one call asks of torch's caching allocator."""

from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Memory:
    """The allocator's statistics over one warm call."""

    peak_bytes: int  # above what was allocated before the call, outputs included
    allocations: int  # requests to the allocator
    device_allocations: int  # requests that missed its cache and reached the driver
    reserved_bytes: int  # what it holds afterwards, for the whole process


def measure_memory(call: Callable[[], object], device: torch.device) -> Memory | None:
    """Runs `call` once, resetting the device's peak statistics. Only CUDA keeps any."""
    if device.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_stats(device)
    call()
    after = torch.cuda.memory_stats(device)
    return Memory(
        peak_bytes=after["allocated_bytes.all.peak"] - before["allocated_bytes.all.current"],
        allocations=after["allocation.all.allocated"] - before["allocation.all.allocated"],
        device_allocations=after["num_device_alloc"] - before["num_device_alloc"],
        reserved_bytes=after["reserved_bytes.all.current"],
    )
