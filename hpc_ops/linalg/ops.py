"""The solvers' ops and backward formulas. Operands have one batch shape, and are not empty."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from hpc_ops.linalg import reference
from hpc_ops.linalg.launching import kernel_for
from hpc_ops.linalg.planning import MAX_SIZE, SCALARS, Task
from hpc_ops.runtime.errors import bad_argument, check_dtype, check_shape
from hpc_ops.runtime.op import Gradient, Op
from hpc_ops.runtime.prepared import Kernel, PreparedOp

Grads = tuple[Tensor | None, ...]


def _check_matrix(op: str, A: Tensor, square: bool = True) -> None:
    check_dtype(op, "A", A, *SCALARS)
    fits = A.dim() >= 2 and all(0 < size <= MAX_SIZE for size in A.shape[-2:])
    if not fits or (square and A.shape[-1] != A.shape[-2]):
        expected = f"hold {'square ' * square}matrices with 1 to {MAX_SIZE} rows and columns"
        raise bad_argument(op, "A", expected, f"shape {list(A.shape)}")


def _column_major(like: Tensor) -> Tensor:
    strides, span = [1, like.shape[-2]], like.shape[-2] * like.shape[-1]
    for size in reversed(like.shape[:-2]):
        strides.insert(0, span)
        span = span * size
    return like.new_empty_strided(like.shape, strides)


def _info(A: Tensor) -> Tensor:
    return A.new_empty(A.shape[:-2], dtype=torch.int32)


def _solution(op: str, A: Tensor, B: Tensor, left: bool = True) -> Tensor:
    _check_matrix(op, A)
    check_dtype(op, "B", B, A.dtype)
    if B.dim() != A.dim() or B.shape[-1 if left else -2] == 0:
        raise bad_argument(op, "B", "hold a right-hand side for each matrix", list(B.shape))
    sides = (A.shape[-1], B.shape[-1]) if left else (B.shape[-2], A.shape[-1])
    check_shape(op, "B", B, (*A.shape[:-2], *sides))
    return _column_major(B)


def _product(a: Tensor, b: Tensor) -> Tensor:
    """As in torch's formulas, neither autocast nor the TF32 flag lowers the precision."""
    if torch.backends.cuda.matmul.fp32_precision == "tf32":
        wide = torch.promote_types(a.dtype, torch.float64)
        return (a.to(wide) @ b.to(wide)).to(a.dtype)
    with torch.autocast(a.device.type, enabled=False):
        return a @ b


def _divide(A: Tensor, B: Tensor, *, upper: bool, left: bool = True, unit: bool = False) -> Tensor:
    X: Tensor = solve_triangular.in_backward(A, B, upper, left, unit, None)
    return X


def _permutation(LU: Tensor, pivots: Tensor) -> Tensor:
    P: Tensor = torch.lu_unpack(LU.detach(), pivots, unpack_data=False)[0]
    return P


def _unit_lower(LU: Tensor) -> Tensor:
    return LU.tril(-1) + torch.eye(*LU.shape[-2:], dtype=LU.dtype, device=LU.device)


def _save_solve(ctx: Any, inputs: Any, output: Any) -> None:
    """Keeps the matrix, the solution and any pivots, and the flags."""
    X = output if isinstance(output, Tensor) else output[0]
    rest = inputs[2:-1]
    ctx.flags = [value for value in rest if not isinstance(value, Tensor)]
    pivots = (value for value in rest if isinstance(value, Tensor))
    ctx.save_for_backward(inputs[0], X if ctx.needs_input_grad[0] else None, *pivots)


def _save_factors(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.flag = inputs[1]
    ctx.save_for_backward(*output[:-1])


def _sides_and_solution(X: Tensor, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return args[0], args[1], X, None, None


def _cholesky_outputs(A: Tensor, upper: bool, _: str | None) -> tuple[Tensor, Tensor]:
    _check_matrix("cholesky", A)
    return _column_major(A), _info(A)


def _prepare_cholesky(outputs: Any, *args: Any) -> Kernel:
    def pointers(outputs: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return args[0], None, outputs[0], None, outputs[1]

    # The upper factor is the transpose of the lower factor of the transpose.
    upper = args[1]
    return kernel_for(Task.CHOLESKY, pointers, reference.cholesky, outputs, args, (upper, upper))


def _cholesky_backward(ctx: Any, grad: Tensor, _: Any) -> Grads:
    (L,) = ctx.saved_tensors
    if ctx.flag:
        L, grad = L.mH, grad.mH
    middle = _product(L.mH, grad).tril()
    middle = 0.5 * (middle + middle.tril(-1).mH)
    return _divide(L, _divide(L.mH, middle, upper=True), upper=False, left=False), None, None


cholesky: Op = PreparedOp(
    "cholesky(Tensor A, bool upper, str? algorithm) -> (Tensor, Tensor)",
    outputs=_cholesky_outputs,
    prepare=_prepare_cholesky,
    reference=reference.cholesky,
    gradient=Gradient(_save_factors, _cholesky_backward),
)


def _lu_outputs(A: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    _check_matrix("lu_factor", A, square=False)
    pivots = A.new_empty((*A.shape[:-2], torch.sym_min(*A.shape[-2:])), dtype=torch.int32)
    return _column_major(A), pivots, _info(A)


def _prepare_lu(outputs: Any, *args: Any) -> Kernel:
    task = Task.LU if args[1] else Task.LU_UNPIVOTED
    return kernel_for(
        task, lambda outputs, args: (args[0], None, *outputs), reference.lu_factor, outputs, args
    )


def _lu_backward(ctx: Any, grad: Tensor, *_: Any) -> Grads:
    LU, pivots = ctx.saved_tensors
    rows, columns = LU.shape[-2:]
    steps = min(rows, columns)
    L, U = _unit_lower(LU[..., :steps]), LU[..., :steps, :].triu()
    L_grad, U_grad = grad[..., :steps].tril(-1), grad[..., :steps, :].triu()
    from_lower, from_upper = _product(L.mH, L_grad), _product(U_grad, U.mH)
    corner = LU[..., :steps, :steps].mH

    def by_lower(B: Tensor) -> Tensor:
        return _divide(corner, B, upper=True, unit=True)

    def by_upper(B: Tensor) -> Tensor:
        return _divide(corner, B, upper=False, left=False)

    if rows == columns:
        result = by_lower(by_upper(from_lower.tril(-1) + from_upper.triu()))
    elif rows < columns:
        leading = by_upper((from_lower - from_upper).tril(-1)) + U_grad[..., :steps]
        result = by_lower(torch.cat([leading, U_grad[..., steps:]], -1))
    else:
        leading = by_lower((from_upper - from_lower).triu()) + L_grad[..., :steps, :]
        result = by_upper(torch.cat([leading, L_grad[..., steps:, :]], -2))
    return _product(_permutation(LU, pivots), result) if ctx.flag else result, None, None


lu_factor: Op = PreparedOp(
    "lu_factor(Tensor A, bool pivot, str? algorithm) -> (Tensor, Tensor, Tensor)",
    outputs=_lu_outputs,
    prepare=_prepare_lu,
    reference=reference.lu_factor,
    gradient=Gradient(_save_factors, _lu_backward),
)


def _prepare_solve(outputs: Any, *args: Any) -> Kernel:
    def pointers(outputs: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return args[0], args[1], outputs[0], None, outputs[1]

    return kernel_for(Task.SOLVE, pointers, reference.solve, outputs, args)


def _solve_backward(ctx: Any, grad: Tensor, _: Any) -> Grads:
    A, X = ctx.saved_tensors
    B_grad = solve.in_backward(A.mH, grad, None)[0]
    return None if X is None else -_product(B_grad, X.mH), B_grad, None


solve: Op = PreparedOp(
    "solve(Tensor A, Tensor B, str? algorithm) -> (Tensor, Tensor)",
    outputs=lambda A, B, _: (_solution("solve", A, B), _info(A)),
    prepare=_prepare_solve,
    reference=reference.solve,
    gradient=Gradient(_save_solve, _solve_backward),
)


def _prepare_triangular(X: Tensor, *args: Any) -> Kernel:
    upper, left, unit = args[2:5]
    # X A = B is the transpose of a system that has the other triangle on its left.
    task = Task((Task.UNIT_LOWER if unit else Task.LOWER) + (upper == left))
    transposed = not left, not left
    return kernel_for(task, _sides_and_solution, reference.solve_triangular, X, args, transposed)


def _triangular_backward(ctx: Any, grad: Tensor) -> Grads:
    (A, X), (upper, left, unit) = ctx.saved_tensors, ctx.flags
    A_grad, B_grad = None, _divide(A.mH, grad, upper=not upper, left=left, unit=unit)
    if X is not None:
        A_grad = -(_product(B_grad, X.mH) if left else _product(X.mH, B_grad))
        A_grad = A_grad.triu(int(unit)) if upper else A_grad.tril(-int(unit))
    return A_grad, B_grad, None, None, None, None


solve_triangular: Op = PreparedOp(
    "solve_triangular(Tensor A, Tensor B, bool upper, bool left, bool unitriangular,"
    " str? algorithm) -> Tensor",
    outputs=lambda A, B, upper, left, *_: _solution("solve_triangular", A, B, left),
    prepare=_prepare_triangular,
    reference=reference.solve_triangular,
    gradient=Gradient(_save_solve, _triangular_backward),
)


def _prepare_cholesky_solve(X: Tensor, *args: Any) -> Kernel:
    task = Task.UPPER_CHOLESKY_SOLVE if args[2] else Task.LOWER_CHOLESKY_SOLVE
    return kernel_for(task, _sides_and_solution, reference.cholesky_solve, X, args)


def _cholesky_solve_backward(ctx: Any, grad: Tensor) -> Grads:
    (L, X), (upper,) = ctx.saved_tensors, ctx.flags
    L_grad, B_grad = None, cholesky_solve.in_backward(L, grad, upper, None)
    if X is not None:
        outer = _product(B_grad, X.mH)
        outer = outer + outer.mH
        L_grad = -(_product(L, outer) if upper else _product(outer, L))
    return L_grad, B_grad, None, None


cholesky_solve: Op = PreparedOp(
    "cholesky_solve(Tensor A, Tensor B, bool upper, str? algorithm) -> Tensor",
    outputs=lambda A, B, *_: _solution("cholesky_solve", A, B),
    prepare=_prepare_cholesky_solve,
    reference=reference.cholesky_solve,
    gradient=Gradient(_save_solve, _cholesky_solve_backward),
)


def _lu_solve_outputs(LU: Tensor, B: Tensor, pivots: Tensor, *_: Any) -> Tensor:
    check_dtype("lu_solve", "pivots", pivots, torch.int32)
    check_shape("lu_solve", "pivots", pivots, LU.shape[:-1])
    return _solution("lu_solve", LU, B)


def _prepare_lu_solve(X: Tensor, *args: Any) -> Kernel:
    def pointers(X: Tensor, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return args[0], args[1], X, args[2].contiguous(), None

    task = Task.TRANSPOSED_LU_SOLVE if args[3] else Task.LU_SOLVE
    return kernel_for(task, pointers, reference.lu_solve, X, args, (args[3], False))


def _lu_solve_backward(ctx: Any, grad: Tensor) -> Grads:
    (LU, X, pivots), (transposed,) = ctx.saved_tensors, ctx.flags
    LU_grad = B_grad = None
    if ctx.needs_input_grad[1]:
        B_grad = lu_solve.in_backward(LU.conj(), grad, pivots, not transposed, None)
    if X is not None and transposed:
        P = _permutation(LU, pivots)
        outer = -_product(_product(P.mT, X.conj()), _product(grad.mT, P))
        lower = _divide(LU.mH, outer, upper=True, left=False, unit=True)
        upper = _divide(LU.mH, _product(_unit_lower(LU).mH, lower), upper=False, left=False)
        LU_grad = lower.tril(-1) + upper.triu()
    elif X is not None:
        upper = _divide(LU.mH, -_product(grad, X.mH), upper=False)
        lower = _divide(LU.mH, _product(upper, LU.triu().mH), upper=True, unit=True)
        LU_grad = lower.tril(-1) + upper.triu()
    return LU_grad, B_grad, None, None, None


lu_solve: Op = PreparedOp(
    "lu_solve(Tensor A, Tensor B, Tensor pivots, bool transposed, str? algorithm) -> Tensor",
    outputs=_lu_solve_outputs,
    prepare=_prepare_lu_solve,
    reference=reference.lu_solve,
    gradient=Gradient(_save_solve, _lu_solve_backward),
)


def _lu_flops(A: torch.Size) -> int:
    short, long = sorted(A[-2:])
    return math.prod(A[:-2]) * short**2 * (3 * long - short) // 3


def _count(op: Op, flops: Callable[..., int]) -> None:
    """LAPACK's leading terms, from the shapes of the first two arguments."""
    register_flop_formula(op.registered.overloadpacket)(lambda A, B, *_, **__: flops(A, B))


_count(cholesky, lambda A, _: _lu_flops(A) // 2)
_count(lu_factor, lambda A, _: _lu_flops(A))
_count(solve, lambda A, B: _lu_flops(A) + 2 * A[-1] * math.prod(B))
_count(solve_triangular, lambda A, B: A[-1] * math.prod(B))
_count(cholesky_solve, lambda A, B: 2 * A[-1] * math.prod(B))
_count(lu_solve, lambda A, B: 2 * A[-1] * math.prod(B))
