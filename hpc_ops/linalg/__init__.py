"""Drop-ins for `torch.linalg`'s solvers, for batches of small matrices."""

from hpc_ops.linalg.functions import (
    cholesky,
    cholesky_ex,
    cholesky_solve,
    lu_factor,
    lu_factor_ex,
    lu_solve,
    solve,
    solve_ex,
    solve_triangular,
)

__all__ = [
    "cholesky",
    "cholesky_ex",
    "cholesky_solve",
    "lu_factor",
    "lu_factor_ex",
    "lu_solve",
    "solve",
    "solve_ex",
    "solve_triangular",
]
