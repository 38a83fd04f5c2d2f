"""Matrices of known condition, and the residuals by which solvers are judged."""

import torch

from hpc_ops.profiling.accuracy import upcast

DTYPES = (torch.float32, torch.float64, torch.complex64)


def conditioned(batch, n, condition, dtype, device, definite=False):
    """Its singular values fall geometrically from 1."""
    wide = torch.promote_types(dtype, torch.float64)
    left, right = torch.linalg.qr(torch.randn(2, batch, n, n, dtype=wide)).Q
    values = condition ** -torch.linspace(0, 1, n, dtype=torch.float64)
    return ((left * values) @ (left if definite else right).mH).to(device, dtype)


def residual(left, right, product):
    """The size of `left @ right - product`, relative to that of the factors, over the batch."""
    left, right, product = (upcast(tensor.detach()) for tensor in (left, right, product))
    norm = torch.linalg.matrix_norm
    return (norm(left @ right - product) / (norm(left) * norm(right))).mean().item()


def lu_residual(A, LU, pivots):
    P, L, U = torch.lu_unpack(LU, pivots)
    return residual(upcast(P) @ upcast(L), U, A)


def assert_as_small(ours, stock, dtype):
    """Residuals of fp64 are themselves rounded, hence the fraction of one rounding."""
    assert ours <= 2 * stock + torch.finfo(dtype).eps / 8, f"{ours:.3g} against {stock:.3g}"
