"""Dense matrix products."""

from functools import partial

import torch
import torch.nn.functional as F

import hpc_ops
from benchmarks.runner.case import Args, Case, randn

# An exact fp32 product takes six 16-bit ones on the tensor cores.
_PEAK_SCALE = {"bf16": 1, "fp16": 1, "fp32": 1 / 6}


def linear(
    m: int, n: int, k: int, target: float | None = None, dtype: str = "bf16", backward: bool = False
) -> Case:
    return Case(
        f"linear {'fwd+bwd ' if backward else ''}{dtype} M{m} N{n} K{k}",
        randn(dtype, (m, k), (n, k), grad=backward),
        hpc_ops.linear,
        F.linear,
        target=target,
        backward=backward,
        flops=(6 if backward else 2) * m * n * k,
        peak_scale=_PEAK_SCALE[dtype],
    )


def linear_gelu(m: int, n: int, k: int, target: float | None = None) -> Case:
    return Case(
        f"linear+bias+gelu bf16 M{m} N{n} K{k}",
        randn("bf16", (m, k), (n, k), (n,)),
        partial(hpc_ops.linear, activation="gelu"),
        lambda x, weight, bias: F.gelu(F.linear(x, weight, bias)),
        # cuBLASLt fuses only the tanh approximation; ours is the exact function.
        {"cublaslt": lambda x, w, bias: torch._addmm_activation(bias, x, w.T, use_gelu=True)},
        target=target,
        flops=2 * m * n * k,
    )


def matmul(majors: str, m: int, n: int, k: int, batch: int | None = None) -> Case:
    """`majors` has a letter for each operand: N if it is row-major, T if transposed."""
    lead = (batch,) if batch else ()

    def inputs() -> Args:
        operands = zip(majors, randn("bf16", (*lead, m, k), (*lead, k, n))(), strict=True)
        return tuple(t.mT.contiguous().mT if major == "T" else t for major, t in operands)

    name = f"matmul {majors} bf16 {f'B{batch} ' if batch else ''}M{m} N{n} K{k}"
    return Case(name, inputs, hpc_ops.matmul, torch.matmul, flops=2 * (batch or 1) * m * n * k)


CASES = [
    linear(512, 512, 512, 1.1),
    linear(1024, 1024, 1024, 1.1),
    linear(2048, 2048, 2048, 1.03),
    linear(4096, 4096, 4096, 1.02),
    linear(8192, 8192, 8192, 1.02),
    linear(8192, 14336, 4096, 1.02),
    linear(8192, 4096, 14336, 1.02),
    linear_gelu(16384, 3072, 768, 1.15),
]

UNTUNED = [
    *(linear(n, n, n) for n in (128, 256, 768, 1536, 3072, 6144)),
    *(linear(m, 4096, 4096) for m in (16, 256, 1000, 32768)),
    linear(16384, 384, 384),
    linear(16384, 768, 3072),
    linear(3000, 5000, 1000),
    linear(1023, 1025, 1027),
    *(linear(n, n, n, dtype=dtype) for dtype in ("fp16", "fp32") for n in (1024, 4096)),
    linear(1024, 1024, 1024, backward=True),
    linear(4096, 4096, 4096, backward=True),
    linear(16384, 3072, 768, backward=True),
    linear_gelu(4096, 1536, 384),
    *(matmul(majors, 4096, 4096, 4096) for majors in ("NN", "TN", "TT")),
    matmul("NN", 1024, 1024, 1024, batch=16),
    matmul("NT", 512, 512, 64, batch=192),
]
