"""Batched solvers. The `_ex` forms are timed, since the plain ones wait for the device."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.runner.case import Args, Case
from hpc_ops import linalg

_DTYPES = {"fp32": torch.float32, "fp64": torch.float64, "c64": torch.complex64}
_FUNCTIONS = {"cholesky": "cholesky_ex", "lu_factor": "lu_factor_ex", "solve": "solve_ex"}


def solver(
    name: str, batch: int, n: int, sides: int = 0, dtype: str = "fp32", **options: Any
) -> Case:
    def inputs() -> Args:
        noise = torch.randn(batch, n, n, dtype=_DTYPES[dtype])
        A = (noise + noise.mH) / (8 * n**0.5) + torch.eye(n)
        if name in ("lu_factor", "solve"):  # Rows in any order, and no pivot near a tie.
            A = A.take_along_dim(torch.rand(batch, n, 1).argsort(1), 1)
        B = (torch.randn(batch, n, sides, dtype=A.dtype),) if sides else ()
        return A.contiguous(), *B

    flags = {"upper": False} if name == "solve_triangular" else {}
    ours, stock = (
        partial(getattr(module, _FUNCTIONS.get(name, name)), **flags)
        for module in (linalg, torch.linalg)
    )

    def check(results: list[Tensor], args: Args) -> None:
        expected = stock(*args)
        first = expected if isinstance(expected, Tensor) else expected[0]
        torch.testing.assert_close(results[0], first)

    label = f"{name} {dtype} B{batch} n{n}" + (f" rhs{sides}" if sides else "")
    # fp64 has no wider oracle.
    return Case(label, inputs, ours, stock, check=check if dtype == "fp64" else None, **options)


_SIZES = ((262144, 4), (65536, 16), (16384, 32), (4096, 64), (1024, 128))
_TARGETS = {
    "cholesky": (20, 8, 6, 4, 3),
    "lu_factor": (3, 3, 2.5, 8, 5),
    "solve_triangular": (10, 4, 4, 4, 3),
}

CASES = [
    solver(name, batch, n, n if name == "solve_triangular" else 0, target=target)
    for name, targets in _TARGETS.items()
    for (batch, n), target in zip(_SIZES, targets, strict=True)
]

UNTUNED = [
    solver("cholesky", 8192, 45),
    solver("cholesky", 20000, 20, dtype="fp64"),
    solver("lu_factor", 2000, 90),
    solver("lu_factor", 30000, 12, dtype="c64"),
    solver("solve", 100000, 6, 1),
    solver("solve", 4096, 48, 8),
    solver("solve_triangular", 16384, 24, 1),
]
