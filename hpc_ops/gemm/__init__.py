"""Dense matrix products."""

from hpc_ops.gemm.functions import addmm, baddbmm, bmm, matmul, mm
from hpc_ops.gemm.layer import linear

__all__ = [
    "addmm",
    "baddbmm",
    "bmm",
    "linear",
    "matmul",
    "mm",
]
