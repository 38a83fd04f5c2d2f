"""The ops in stock torch."""

import torch
from torch import Tensor


def cholesky(A: Tensor, upper: bool, _: str | None) -> tuple[Tensor, ...]:
    return tuple(torch.linalg.cholesky_ex(A, upper=upper))


def lu_factor(A: Tensor, pivot: bool, _: str | None) -> tuple[Tensor, ...]:
    return tuple(torch.linalg.lu_factor_ex(A, pivot=pivot))


def solve(A: Tensor, B: Tensor, _: str | None) -> tuple[Tensor, ...]:
    return tuple(torch.linalg.solve_ex(A, B))


def solve_triangular(
    A: Tensor, B: Tensor, upper: bool, left: bool, unit: bool, _: str | None
) -> Tensor:
    X: Tensor = torch.linalg.solve_triangular(A, B, upper=upper, left=left, unitriangular=unit)
    return X


def cholesky_solve(L: Tensor, B: Tensor, upper: bool, _: str | None) -> Tensor:
    return torch.cholesky_solve(B, L, upper)


def lu_solve(LU: Tensor, B: Tensor, pivots: Tensor, transposed: bool, _: str | None) -> Tensor:
    X: Tensor = torch.linalg.lu_solve(
        LU.conj() if transposed else LU, pivots, B, adjoint=transposed
    )
    return X
