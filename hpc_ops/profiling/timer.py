"""Times functions against each other under the same conditions."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import cycle, islice
from statistics import median
from typing import Any

import torch

from hpc_ops.profiling.clocks import Sample, device_sample, wall_sample
from hpc_ops.profiling.memory import Memory, measure_memory
from hpc_ops.profiling.rotation import copies_to_miss, l2_bytes, replicate, tensors_in

Context = Callable[[], AbstractContextManager[Any]]

# The launch queue holds about 1000 kernels, and a call may launch several.
_MAX_CALLS = 200
_BRIEF_CALLS = 16
_ATTEMPTS = 4


@dataclass(frozen=True)
class Measurement:
    """Medians over the samples, in microseconds per call."""

    time_us: float
    host_us: float  # until the call returns, whatever the device has left to do
    samples_us: tuple[float, ...]
    host_bound: bool  # the host could not run ahead, so a device time includes waiting for it
    memory: Memory | None
    device: str


def measure(fn: Callable[..., object], *args: Any, **options: Any) -> Measurement:
    """Times `fn(*args)`. The options are those of `compare`."""
    return compare({"fn": fn}, *args, **options)["fn"]


def compare(
    fns: Mapping[str, Callable[..., object]],
    *args: Any,
    samples: int = 7,
    sample_ms: float = 3.0,
    wall: bool = False,
    copies: int | None = None,
    contexts: Mapping[str, Context] | None = None,
) -> dict[str, Measurement]:
    """Times each `fn(*args)`, interleaved, so that a card that throttles slows them all alike.

    Args:
        fns: the rivals by name.
        args: their arguments. Tensors captured in a closure are not rotated.
        samples: batches timed for each rival.
        sample_ms: the duration that a batch aims at.
        wall: wall time, host included, instead of device time. The CPU has only wall time.
        copies: sets of arguments used in turn; by default, enough to miss the L2 cache.
        contexts: for some rivals, a factory of the context to call them in, entered untimed.
    """
    for name, value in (("samples", samples), ("sample_ms", sample_ms), ("copies", copies)):
        if value is not None and value <= 0:
            raise ValueError(f"compare: expected {name} to be positive, got {value}")
    contexts = contexts or {}
    if unknown := sorted(contexts.keys() - fns.keys()):
        raise ValueError(f"compare: expected contexts for some of {list(fns)}, got {unknown}")

    device = _device_of(args)
    on_gpu = device.type == "cuda"
    if copies is None:
        copies = copies_to_miss(l2_bytes(device), args)
    # One cursor for all rivals, so that none starts on the inputs that another has just read.
    inputs = cycle(replicate(args, copies))
    rivals = [
        Rival(fn, contexts.get(name, nullcontext), inputs, device, sample_ms, wall or not on_gpu)
        for name, fn in fns.items()
    ]
    take_turns(rivals, samples + 1)
    return {name: rival.result() for name, rival in zip(fns, rivals, strict=True)}


def take_turns(rivals: Sequence["Rival"], samples: int) -> None:
    for turn in range(samples):
        for index in range(len(rivals)):
            rivals[(turn + index) % len(rivals)].take_sample()


def _device_of(args: tuple[Any, ...]) -> torch.device:
    if devices := [tensor.device for tensor in tensors_in(args)]:
        return next((device for device in devices if device.type == "cuda"), devices[0])
    # A closure hides its tensors, but they can be on a GPU only if CUDA has started.
    return torch.device("cuda" if torch.cuda.is_initialized() else "cpu")


class Rival:
    """One function's samples, each batch sized from the one before."""

    def __init__(
        self,
        fn: Callable[..., object],
        context: Context,
        inputs: Iterator[tuple[Any, ...]],
        device: torch.device,
        sample_ms: float,
        wall: bool,
        *,
        is_brief: bool = False,
    ) -> None:
        """A brief rival has short batches, and leaves the allocator's statistics alone."""
        self.fn, self.context, self.inputs, self.device = fn, context, inputs, device
        self.sample_us, self.wall = sample_ms * 1e3, wall
        self.max_calls = _BRIEF_CALLS if is_brief else _MAX_CALLS
        self.samples: list[Sample] = []
        with context():
            fn(*next(inputs))  # loads or compiles its kernels
            self.memory = None if is_brief else measure_memory(lambda: fn(*next(inputs)), device)
            self.last = wall_sample(fn, [next(inputs)], device)

    def take_sample(self) -> None:
        fitting = round(self.sample_us / max(self.last.time_us, self.last.host_us))
        calls = max(1, min(fitting, self.max_calls))
        with self.context():
            if self.wall:
                self.last = wall_sample(self.fn, list(islice(self.inputs, calls)), self.device)
            else:
                self.last = self._sample_ahead(calls)
        self.samples.append(self.last)

    def _sample_ahead(self, calls: int) -> Sample:
        # A function that synchronizes can never run ahead: stop spending sleeps on it.
        if self.last.host_bound and len(self.samples) > 1 and self.samples[-2].host_bound:
            return device_sample(self.fn, list(islice(self.inputs, calls)), self.device, 0)
        for attempt in range(_ATTEMPTS):
            if attempt > 1:  # once is a hiccup of the host; twice suggests a full launch queue
                calls = self.max_calls = max(1, calls // 3)
            sleep_us = (1.25 * self.last.host_us * calls + 100) * 2**attempt
            sample = device_sample(self.fn, list(islice(self.inputs, calls)), self.device, sleep_us)
            if not sample.host_bound:
                return sample
        # This host time includes waiting for the sleep, so it must not size the next sleep.
        return sample._replace(host_us=self.last.host_us)

    def result(self) -> Measurement:
        times, host_times, host_bound = zip(*self.samples[1:], strict=True)  # the first warms up
        return Measurement(
            time_us=median(times),
            host_us=median(host_times),
            samples_us=times,
            host_bound=2 * sum(host_bound) >= len(times),
            memory=self.memory,
            device=str(self.device),
        )
