"""Products in groups whose sizes stay on the device."""

from hpc_ops.gemm.grouped.function import grouped_mm

__all__ = ["grouped_mm"]
