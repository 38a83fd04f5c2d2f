"""Times one batch of back-to-back calls."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

Batch = Sequence[tuple[Any, ...]]

# Near the highest clock of a data-centre card; a slower clock only makes the sleep longer.
_CYCLES_PER_US = 2000


class Sample(NamedTuple):
    """Microseconds per call of one batch."""

    time_us: float
    host_us: float
    host_bound: bool = False


def wall_sample(fn: Callable[..., object], batch: Batch, device: torch.device) -> Sample:
    """From the first call until the device is idle."""
    _synchronize(device)
    start = time.perf_counter()
    host_us = _issue(fn, batch)
    _synchronize(device)
    return Sample((time.perf_counter() - start) * 1e6 / len(batch), host_us)


def device_sample(
    fn: Callable[..., object], batch: Batch, device: torch.device, sleep_us: float
) -> Sample:
    """Between two events, queued behind a sleep so that the device never waits for the host."""
    with torch.cuda.device(device):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(int(sleep_us * _CYCLES_PER_US))
        start.record()
        host_us = _issue(fn, batch)
        end.record()
        # If the device is still asleep now, the whole batch was queued before any of it ran.
        host_bound = start.query()
        end.synchronize()
    return Sample(start.elapsed_time(end) * 1e3 / len(batch), host_us, host_bound)


def _issue(fn: Callable[..., object], batch: Batch) -> float:
    start = time.perf_counter()
    for args in batch:
        fn(*args)
    return (time.perf_counter() - start) * 1e6 / len(batch)


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
