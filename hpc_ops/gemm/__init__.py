"""Dense matrix products."""

from hpc_ops.gemm.functions import addmm, linear, matmul

__all__ = ["addmm", "linear", "matmul"]
