"""Contract cases. fp64 has no wider oracle, so test_solvers.py judges it by residuals."""

import torch

from hpc_ops import linalg
from tests.contract import Call, Case

FP32 = (torch.float32,)
BOTH = (torch.float32, torch.complex64)


def noise(make, *shape):
    values = make(*shape, dtype=torch.float32)
    if make.dtype.is_complex:
        values = torch.complex(values, make(*shape, dtype=torch.float32))
    return values


def dominant(make, *shape):
    """Well conditioned, as are its triangles, and positive definite when read by either."""
    rows, columns = shape[-2:]
    diagonal = torch.eye(rows, columns, device=make.device)
    return noise(make, *shape) * (1 - diagonal) / (8 * max(rows, columns) ** 0.5) + 1.5 * diagonal


def definite(make, *shape):
    A = dominant(make, *shape)
    return (A + A.mH).contiguous()


def shuffled(make, *shape):
    """Needs pivoting, and no two rows come close to a tie."""
    return dominant(make, *shape).roll(2, -2)


def factored(make, n, sides, **options):
    pivots = make.integers(1, n + 1, 24, n, dtype=torch.int32)
    return Call(dominant(make, 24, n, n), pivots, noise(make, *sides), **options)


def case(name, function, inputs, dtypes=FP32, **options):
    stock = getattr(torch.linalg, function, None) or getattr(torch, function)
    return Case(name, inputs, getattr(linalg, function), stock, dtypes=dtypes, **options)


# The plain forms read `info` on the host, which a graph cannot capture.
WAITS = {"skip": ("graph",)}

CASES = [
    case("cholesky", "cholesky", lambda make: Call(definite(make, 24, 13, 13)), BOTH, **WAITS),
    case(
        "cholesky_ex_upper",
        "cholesky_ex",
        lambda make: Call(definite(make, 3, 4, 40, 40), upper=True),
        BOTH,
    ),
    case("lu_factor", "lu_factor", lambda make: Call(shuffled(make, 50, 4, 4)), BOTH, **WAITS),
    case(
        "lu_factor_ex_wide",
        "lu_factor_ex",
        lambda m: Call(shuffled(m, 24, 11, 19)),
    ),
    case(
        "lu_factor_ex_tall",
        "lu_factor_ex",
        lambda make: Call(shuffled(make, 24, 35, 10)),
        BOTH,
    ),
    case(
        "solve_vectors",
        "solve",
        lambda make: Call(shuffled(make, 24, 20, 20), noise(make, 24, 20)),
        same_strides=False,  # Ours are contiguous, where torch puts the batch innermost.
        **WAITS,
    ),
    case(
        "solve_ex_right_broadcast",
        "solve_ex",
        lambda make: Call(shuffled(make, 9, 1, 7, 7), noise(make, 2, 1, 3, 5, 7), left=False),
        BOTH,
    ),
    case(
        "solve_triangular",
        "solve_triangular",
        lambda make: Call(dominant(make, 24, 12, 12), noise(make, 24, 12, 40), upper=True),
        BOTH,
    ),
    case(
        "solve_triangular_right_unit",
        "solve_triangular",
        lambda make: Call(
            dominant(make, 24, 16, 16),
            noise(make, 24, 8, 16),
            upper=True,
            left=False,
            unitriangular=True,
        ),
    ),
    case(
        "cholesky_solve",
        "cholesky_solve",
        lambda make: Call(noise(make, 24, 10, 3), dominant(make, 24, 10, 10).tril()),
        BOTH,
    ),
    case(
        "lu_solve",
        "lu_solve",
        lambda make: factored(make, 9, (24, 9, 5)),
        BOTH,
    ),
    case(
        "lu_solve_adjoint",
        "lu_solve",
        lambda make: factored(make, 9, (9, 5), adjoint=True),
        BOTH,
    ),
]
