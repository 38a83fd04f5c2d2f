"""The ops in stock torch. `out` takes an op's outputs, for the vendor plan."""

from typing import Any

import torch
from torch import Tensor


def cholesky(A: Tensor, upper: bool, _: str | None, out: Any = None) -> Any:
    return tuple(torch.linalg.cholesky_ex(A, upper=upper, out=out))


def lu_factor(A: Tensor, pivot: bool, _: str | None, out: Any = None) -> Any:
    return tuple(torch.linalg.lu_factor_ex(A, pivot=pivot, out=out))


def solve(A: Tensor, B: Tensor, _: str | None, out: Any = None) -> Any:
    return tuple(torch.linalg.solve_ex(A, B, out=out))


def solve_triangular(
    A: Tensor, B: Tensor, upper: bool, left: bool, unit: bool, _: str | None, out: Any = None
) -> Any:
    # Given a conjugate view, torch may turn `out` into one.
    A, B = A.resolve_conj(), B.resolve_conj()
    return torch.linalg.solve_triangular(A, B, upper=upper, left=left, unitriangular=unit, out=out)


def cholesky_solve(L: Tensor, B: Tensor, upper: bool, _: str | None, out: Any = None) -> Any:
    return torch.cholesky_solve(B, L, upper, out=out)


def lu_solve(
    LU: Tensor, B: Tensor, pivots: Tensor, transposed: bool, _: str | None, out: Any = None
) -> Any:
    LU = LU.conj() if transposed else LU
    return torch.linalg.lu_solve(LU, pivots, B, adjoint=transposed, out=out)
