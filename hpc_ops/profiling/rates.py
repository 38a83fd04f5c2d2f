"""A measured time as rates, and as a share of what the device can do."""

from dataclasses import dataclass
from functools import cache

import torch

from hpc_ops.profiling.timer import Measurement, measure


@dataclass(frozen=True)
class Peaks:
    """The two ceilings of a device."""

    tflops: float
    gbps: float

    def __post_init__(self) -> None:
        if not (self.tflops > 0 and self.gbps > 0):
            raise ValueError(f"Peaks: expected positive tflops and gbps, got {self}")


@dataclass(frozen=True)
class Roofline:
    """Where a call stands under the ceilings."""

    tflops: float
    gbps: float
    intensity: float  # FLOPs per byte
    floor_us: float  # the time at the ceiling that binds
    share: float  # the floor over the measured time
    bound: str  # "compute" or "memory"


@cache
def measure_peaks(device: torch.device | str, dtype: torch.dtype = torch.bfloat16) -> Peaks:
    """The best rates of stock torch's large matrix product and large copy, measured once."""
    n, size = (4096, 1 << 29) if torch.device(device).type == "cuda" else (256, 1 << 25)
    # A generator of its own leaves the caller's random stream alone.
    generator = torch.Generator(device).manual_seed(0)
    a, b = torch.randn(2, n, n, device=device, dtype=dtype, generator=generator)
    product = measure(torch.mm, a, b.T)
    copy = measure(torch.clone, torch.rand(size // 4, device=device, generator=generator), copies=1)
    return Peaks(2 * n**3 / min(product.samples_us) / 1e6, 2 * size / min(copy.samples_us) / 1e3)


def roofline(
    measurement: Measurement,
    *,
    flops: float = 0,
    nbytes: float,
    peaks: Peaks | None = None,
    dtype: torch.dtype = torch.bfloat16,
) -> Roofline:
    """Rates of a call that must do `flops` and move `nbytes`, each input and output counted once.

    Without `peaks`, they are measured for `dtype` on the measurement's device.
    """
    if flops < 0 or nbytes <= 0:
        raise ValueError(f"roofline: expected flops >= 0 and nbytes > 0, got {flops} and {nbytes}")
    peaks = peaks or measure_peaks(measurement.device, dtype)
    compute_us, memory_us = flops / peaks.tflops / 1e6, nbytes / peaks.gbps / 1e3
    floor_us = max(compute_us, memory_us)
    return Roofline(
        tflops=flops / measurement.time_us / 1e6,
        gbps=nbytes / measurement.time_us / 1e3,
        intensity=flops / nbytes,
        floor_us=floor_us,
        share=floor_us / measurement.time_us,
        bound="compute" if compute_us > memory_us else "memory",
    )
