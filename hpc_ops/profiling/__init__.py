"""Time, rates and memory of any torch function."""

from hpc_ops.profiling.memory import Memory
from hpc_ops.profiling.rates import Peaks, Roofline, measure_peaks, roofline
from hpc_ops.profiling.rotation import bytes_in
from hpc_ops.profiling.timer import Measurement, compare, measure

__all__ = [
    "Measurement",
    "Memory",
    "Peaks",
    "Roofline",
    "bytes_in",
    "compare",
    "measure",
    "measure_peaks",
    "roofline",
]
