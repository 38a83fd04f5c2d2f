"""Dense matrix products."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

import hpc_ops
from benchmarks.runner.case import Args, Case, Function, randn

# An exact fp32 product takes six 16-bit ones on the tensor cores.
_PEAK_SCALE = {"bf16": 1, "fp16": 1, "fp32": 1 / 6, "tf32": 1 / 2}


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


@contextmanager
def _tf32() -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def matmul(
    majors: str,
    m: int,
    n: int,
    k: int,
    target: float | None = None,
    precision: str = "bf16",
    batch: int | None = None,
) -> Case:
    """`majors` has a letter for each operand: N if it is row-major, T if transposed."""
    lead = (batch,) if batch else ()

    def inputs() -> Args:
        dtype = precision.replace("tf32", "fp32")
        operands = zip(majors, randn(dtype, (*lead, m, k), (*lead, k, n))(), strict=True)
        return tuple(t.mT.contiguous().mT if major == "T" else t for major, t in operands)

    return Case(
        f"matmul {majors} {precision} {f'B{batch} ' if batch else ''}M{m} N{n} K{k}",
        inputs,
        hpc_ops.matmul,
        torch.matmul,
        target=target,
        flops=2 * (batch or 1) * m * n * k,
        peak_scale=_PEAK_SCALE[precision],
        context=_tf32 if precision == "tf32" else nullcontext,
    )


def to_fp32(m: int, n: int, k: int) -> Case:
    def stock(a: Tensor, b: Tensor) -> Tensor:
        wider = a.is_cuda and a.dtype != torch.float64
        return torch.mm(a, b, torch.float32) if wider else a.double() @ b.double()

    ours = partial(hpc_ops.mm, out_dtype=torch.float32)
    inputs = randn("bf16", (m, k), (k, n))
    return Case(f"mm bf16 to fp32 M{m} N{n} K{k}", inputs, ours, stock, flops=2 * m * n * k)


def _multiply_and_sum(a: Tensor, b: Tensor) -> Tensor:
    return (a.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2)


def _compiled_sum(a: Tensor, b: Tensor) -> Tensor:
    """Inductor makes this one kernel, which beats cuBLAS on tiny matrices."""
    return _compiled()(a, b)


@cache
def _compiled() -> Function:
    return torch.compile(_multiply_and_sum, fullgraph=True, dynamic=False)


def bmm(
    dtype: str, batch: int, side: int, target: float | None = None, backward: bool = False
) -> Case:
    return Case(
        f"bmm {'fwd+bwd ' if backward else ''}{dtype} B{batch} {side}^3",
        randn(dtype, (batch, side, side), (batch, side, side), grad=backward),
        hpc_ops.bmm,
        torch.bmm,
        {"mul+sum": _compiled_sum} if side <= 16 else {},
        target=target,
        backward=backward,
        flops=(6 if backward else 2) * batch * side**3,
        peak_scale=_PEAK_SCALE[dtype],
    )


CASES = [
    linear(512, 512, 512, 1.1),
    linear(1024, 1024, 1024, 1.1),
    linear(2048, 2048, 2048, 1.03),
    linear(4096, 4096, 4096, 1.02),
    linear(8192, 8192, 8192, 1.02),
    linear(8192, 14336, 4096, 1.02),
    linear(8192, 4096, 14336, 1.02),
    linear_gelu(16384, 3072, 768, 1.15),
    linear(4097, 4097, 4097, 1.1),
    linear(8192, 50257, 768, 1.1),
    linear(128, 128, 65536, 1.25),
    *(
        linear(m, 4096, 4096, target)
        for m, target in ((1, 1.25), (16, 1.25), (64, 1.2), (256, 1.1))
    ),
    *(linear(m, 14336, 4096, 1.05) for m in (1, 16, 64)),
    linear(256, 14336, 4096, 1.1),
    matmul("NN", 1024, 1024, 1024, 2, "fp32"),
    matmul("NN", 4096, 4096, 4096, 2.2, "fp32"),
    matmul("NN", 1024, 1024, 1024, 1, "tf32"),
    matmul("NN", 4096, 4096, 4096, 1, "tf32"),
    bmm("fp32", 262144, 4, 1),
    bmm("fp32", 65536, 8, 4),
    bmm("fp32", 16384, 32, 1.2),
    bmm("bf16", 65536, 16, 5),
    bmm("bf16", 4096, 64, 1.05),
]

UNTUNED = [
    *(linear(n, n, n) for n in (128, 256, 768, 1536, 3072, 6144)),
    *(linear(m, 4096, 4096) for m in (4, 100, 1000, 32768)),
    linear(16384, 384, 384),
    linear(16384, 768, 3072),
    linear(3000, 5000, 1000),
    linear(1023, 1025, 1027),
    linear(8, 11008, 5120),
    linear(32, 50257, 768),
    linear(8, 4096, 4096, backward=True),
    *(linear(m, 4096, 4096, dtype="fp32") for m in (1, 64)),
    linear(256, 256, 256, dtype="fp32"),
    linear(4096, 3072, 768, dtype="fp32", backward=True),
    *(matmul(majors, 3000, 2000, 5000, precision="tf32") for majors in ("NT", "TN")),
    to_fp32(4096, 4096, 4096),
    bmm("fp32", 1_000_000, 3),
    bmm("fp16", 20000, 24),
    bmm("bf16", 512, 128),
    bmm("bf16", 16384, 32, backward=True),
    *(linear(n, n, n, dtype=dtype) for dtype in ("fp16", "fp32") for n in (1024, 4096)),
    linear(1024, 1024, 1024, backward=True),
    linear(4096, 4096, 4096, backward=True),
    linear(16384, 3072, 768, backward=True),
    linear_gelu(4096, 1536, 384),
    *(matmul(majors, 4096, 4096, 4096) for majors in ("NN", "TN", "TT")),
    matmul("NN", 1024, 1024, 1024, batch=16),
    matmul("NT", 512, 512, 64, batch=192),
]
