"""The public solvers. What the kernels cannot take goes to torch, which also words the errors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hpc_ops.linalg import ops
from hpc_ops.linalg.planning import ALGORITHMS, MAX_SIZE, SCALARS
from hpc_ops.runtime.routing import Unsupported, public

_results: Any = torch.return_types  # Its stubs lack the types of torch.linalg.
_MISMATCH = Unsupported("the operands are empty, or their shapes or dtypes do not match")


def _drop_in(stock: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return public(stock, algorithms=ALGORITHMS, dtypes=SCALARS)


def _refusal(A: Tensor, out: object, square: bool = True) -> Unsupported | None:
    shape = A.shape
    if out is not None:
        return Unsupported("`out` is given")
    if len(shape) < 2 or A.numel() == 0 or (square and shape[-1] != shape[-2]):
        return _MISMATCH
    if shape[-1] > MAX_SIZE or shape[-2] > MAX_SIZE:
        return Unsupported(f"the matrices have more than {MAX_SIZE} rows or columns")
    return None


def _system(A: Tensor, B: Tensor, left: bool, out: object) -> tuple[Tensor, Tensor] | Unsupported:
    """The two operands, broadcast to one batch shape."""
    if (refusal := _refusal(A, out)) is not None:
        return refusal
    a, b = A.shape, B.shape
    if len(b) < 2 or B.numel() == 0 or B.dtype != A.dtype or b[-2 if left else -1] != a[-1]:
        return _MISMATCH
    if len(a) == len(b) and a[:-2] == b[:-2]:
        return A, B
    batch = torch.broadcast_shapes(a[:-2], b[:-2])
    return A.expand(*batch, -1, -1), B.expand(*batch, -1, -1)


def _check(info: Tensor, name: str) -> None:
    torch.ops.aten._linalg_check_errors(info, name, is_matrix=info.dim() == 0)


@_drop_in(torch.linalg.cholesky_ex)
def cholesky_ex(
    input: Tensor,
    *,
    upper: bool = False,
    check_errors: bool = False,
    out: Any = None,
    algorithm: str | None = None,
) -> Any:
    """`torch.linalg.cholesky_ex`: the factor and `info`, without waiting for the device."""
    if (refusal := _refusal(input, out)) is not None:
        return refusal
    L, info = ops.cholesky(input, bool(upper), algorithm)
    if check_errors:
        _check(info, "linalg.cholesky_ex")
    return _results.linalg_cholesky_ex((L, info))


@_drop_in(torch.linalg.cholesky)
def cholesky(
    input: Tensor, *, upper: bool = False, out: Tensor | None = None, algorithm: str | None = None
) -> Any:
    """`torch.linalg.cholesky`. It waits for the device, to raise `LinAlgError` on a failure."""
    if (refusal := _refusal(input, out)) is not None:
        return refusal
    L, info = ops.cholesky(input, bool(upper), algorithm)
    _check(info, "linalg.cholesky")
    return L


@_drop_in(torch.cholesky_solve)
def cholesky_solve(
    input: Tensor,
    input2: Tensor,
    upper: bool = False,
    *,
    out: Tensor | None = None,
    algorithm: str | None = None,
) -> Any:
    """`torch.cholesky_solve`: `input` has the right-hand sides, and `input2` the factor."""
    system = _system(input2, input, True, out)
    if isinstance(system, Unsupported):
        return system
    return ops.cholesky_solve(*system, bool(upper), algorithm)


@_drop_in(torch.linalg.lu_factor_ex)
def lu_factor_ex(
    A: Tensor,
    *,
    pivot: bool = True,
    check_errors: bool = False,
    out: Any = None,
    algorithm: str | None = None,
) -> Any:
    """`torch.linalg.lu_factor_ex`: factors, pivots and `info`, without waiting for the device."""
    if (refusal := _refusal(A, out, square=False)) is not None:
        return refusal
    LU, pivots, info = ops.lu_factor(A, bool(pivot), algorithm)
    if check_errors:
        _check(info, "torch.linalg.lu_factor_ex")
    return _results.linalg_lu_factor_ex((LU, pivots, info))


@_drop_in(torch.linalg.lu_factor)
def lu_factor(
    A: Tensor, *, pivot: bool = True, out: Any = None, algorithm: str | None = None
) -> Any:
    """`torch.linalg.lu_factor`. It waits for the device, to raise an error on a zero pivot."""
    if (refusal := _refusal(A, out, square=False)) is not None:
        return refusal
    LU, pivots, info = ops.lu_factor(A, bool(pivot), algorithm)
    _check(info, "torch.linalg.lu_factor")
    return _results.linalg_lu_factor((LU, pivots))


@_drop_in(torch.linalg.lu_solve)
def lu_solve(
    LU: Tensor,
    pivots: Tensor,
    B: Tensor,
    *,
    left: bool = True,
    adjoint: bool = False,
    out: Tensor | None = None,
    algorithm: str | None = None,
) -> Any:
    """`torch.linalg.lu_solve`. A pivot outside the matrix makes that matrix's solution NaN."""
    system = _system(LU, B, left, out)
    if isinstance(system, Unsupported):
        return system
    if pivots.dtype != torch.int32 or pivots.shape != LU.shape[:-1]:
        return _MISMATCH
    if system[0] is not LU:
        pivots = pivots.expand(system[0].shape[:-1])
    LU, B = system
    # On the right, the system is transposed. So is an adjoint, of the conjugate.
    transposed = bool(adjoint) == bool(left)
    LU = LU.conj() if adjoint else LU
    X = ops.lu_solve(LU, B if left else B.mT, pivots, transposed, algorithm)
    return X if left else X.mT


def _solve(
    A: Tensor, B: Tensor, left: bool, out: object, algorithm: str | None
) -> tuple[Tensor, Tensor] | Unsupported:
    has_vectors = B.dim() == 1 or (B.dim() == A.dim() - 1 and B.shape == A.shape[:-1])
    if has_vectors and not left:
        return _MISMATCH
    system = _system(A, B.unsqueeze(-1) if has_vectors else B, left, out)
    if isinstance(system, Unsupported):
        return system
    matrices, sides = system if left else (system[0].mT, system[1].mT)
    X, info = ops.solve(matrices, sides, algorithm)
    if system[0] is not A:  # There is one `info` for each matrix that was given.
        added = (0,) * (matrices.dim() - A.dim())
        info = info[(*added, *(slice(size) for size in A.shape[:-2]))].contiguous()
    return X.squeeze(-1) if has_vectors else X if left else X.mT, info


@_drop_in(torch.linalg.solve_ex)
def solve_ex(
    A: Tensor,
    B: Tensor,
    *,
    left: bool = True,
    check_errors: bool = False,
    out: Any = None,
    algorithm: str | None = None,
) -> Any:
    """`torch.linalg.solve_ex`: the solution and `info`, without waiting for the device."""
    result = _solve(A, B, left, out, algorithm)
    if isinstance(result, Unsupported):
        return result
    if check_errors:
        _check(result[1], "torch.linalg.solve_ex")
    return _results.linalg_solve_ex(result)


@_drop_in(torch.linalg.solve)
def solve(
    A: Tensor,
    B: Tensor,
    *,
    left: bool = True,
    out: Tensor | None = None,
    algorithm: str | None = None,
) -> Any:
    """`torch.linalg.solve`. It waits for the device, to raise `LinAlgError` if `A` is singular."""
    result = _solve(A, B, left, out, algorithm)
    if isinstance(result, Unsupported):
        return result
    _check(result[1], "torch.linalg.solve")
    return result[0]


@_drop_in(torch.linalg.solve_triangular)
def solve_triangular(
    input: Tensor,
    B: Tensor,
    *,
    upper: bool,
    left: bool = True,
    unitriangular: bool = False,
    out: Tensor | None = None,
    algorithm: str | None = None,
) -> Any:
    """`torch.linalg.solve_triangular`."""
    system = _system(input, B, left, out)
    if isinstance(system, Unsupported):
        return system
    return ops.solve_triangular(*system, bool(upper), bool(left), bool(unitriangular), algorithm)
