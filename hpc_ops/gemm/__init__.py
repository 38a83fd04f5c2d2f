"""Dense matrix products."""

from hpc_ops.gemm.foreach import foreach_mm
from hpc_ops.gemm.functions import addmm, baddbmm, bmm, matmul, mm
from hpc_ops.gemm.gated import gated_linear
from hpc_ops.gemm.grouped import grouped_mm
from hpc_ops.gemm.layer import linear

__all__ = [
    "addmm",
    "baddbmm",
    "bmm",
    "foreach_mm",
    "gated_linear",
    "grouped_mm",
    "linear",
    "matmul",
    "mm",
]
