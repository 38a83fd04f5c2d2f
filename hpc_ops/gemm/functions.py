"""`matmul` and its relatives: torch's argument rules, mapped onto the product op."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hpc_ops.gemm.destination import Multiply, into
from hpc_ops.gemm.planning import ALGORITHMS, SPECIALISTS
from hpc_ops.gemm.product import product
from hpc_ops.gemm.widening import widened, wider_dtype
from hpc_ops.runtime.errors import bad_argument, check_broadcasts, check_dtype
from hpc_ops.runtime.routing import public

_public = partial(public, algorithms=ALGORITHMS, specialists=SPECIALISTS, autocast="lower")


def _stock(function: Callable[..., Tensor], *names: str) -> Callable[..., Tensor]:
    """torch's function of the tensors `names`, which `out_dtype` follows."""

    def call(*args: Any, out_dtype: torch.dtype | None = None, **keywords: Any) -> Tensor:
        if len(args) > len(names) and isinstance(args[-1], torch.dtype | None):
            args, out_dtype = args[:-1], args[-1]
        if out_dtype is None:
            return function(*args, **keywords)
        args += tuple(keywords.pop(name) for name in names[len(args) :])
        return widened(function.__name__, function, out_dtype, *args, **keywords)

    return call


@_public(_stock(torch.matmul, "input", "other"))
def matmul(
    input: Tensor,
    other: Tensor,
    *,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    algorithm: str | None = None,
) -> Tensor:
    """A drop-in for `torch.matmul`: vectors, matrices and broadcast batches."""
    _check_factors("matmul", "input", input, "other", other)
    return _multiplied("matmul", input, other, out_dtype, out, algorithm)


@_public(_stock(torch.mm, "input", "mat2"))
def mm(
    input: Tensor,
    mat2: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
    algorithm: str | None = None,
) -> Tensor:
    """The product of two matrices; a drop-in for `torch.mm`."""
    _check_matrices("mm", 2, "input", input, "mat2", mat2)
    return _multiplied("mm", input, mat2, out_dtype, out, algorithm)


@_public(_stock(torch.bmm, "input", "mat2"))
def bmm(
    input: Tensor,
    mat2: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
    algorithm: str | None = None,
) -> Tensor:
    """The products of two batches of matrices; a drop-in for `torch.bmm`."""
    _check_matrices("bmm", 3, "input", input, "mat2", mat2)
    return _added("bmm", None, input, mat2, 1, 1, out_dtype, out, algorithm)


@_public(_stock(torch.addmm, "input", "mat1", "mat2"))
def addmm(
    input: Tensor,
    mat1: Tensor,
    mat2: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    beta: float = 1,
    alpha: float = 1,
    out: Tensor | None = None,
    algorithm: str | None = None,
) -> Tensor:
    """`beta * input + alpha * mat1 @ mat2`; a drop-in for `torch.addmm`."""
    _check_matrices("addmm", 2, "mat1", mat1, "mat2", mat2)
    return _added("addmm", input, mat1, mat2, beta, alpha, out_dtype, out, algorithm)


@_public(_stock(torch.baddbmm, "input", "batch1", "batch2"))
def baddbmm(
    input: Tensor,
    batch1: Tensor,
    batch2: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    beta: float = 1,
    alpha: float = 1,
    out: Tensor | None = None,
    algorithm: str | None = None,
) -> Tensor:
    """`beta * input + alpha * batch1 @ batch2`; a drop-in for `torch.baddbmm`."""
    _check_matrices("baddbmm", 3, "batch1", batch1, "batch2", batch2)
    return _added("baddbmm", input, batch1, batch2, beta, alpha, out_dtype, out, algorithm)


def _multiplied(
    op: str,
    left: Tensor,
    right: Tensor,
    out_dtype: torch.dtype | None,
    out: Tensor | None,
    algorithm: str | None,
) -> Tensor:
    rest = None, None, 1.0, 1.0, None, False, wider_dtype(op, out_dtype, left), algorithm
    if out is None:
        return _broadcast_product(left, right, rest, product)
    return into(op, out, partial(_broadcast_product, left, right, rest), left, right)


def _broadcast_product(
    left: Tensor, right: Tensor, rest: tuple[Any, ...], multiply: Multiply
) -> Tensor:
    """`rest` is the product op's arguments after the factors."""
    if right.dim() == 2:
        return multiply(left, right.mT, *rest)[0]
    if right.dim() == 1:
        return multiply(left, right.unsqueeze(0), *rest)[0].squeeze(-1)
    if left.dim() == 1:
        return multiply(right.mT, left.unsqueeze(0), *rest)[0].squeeze(-1)
    batch = _broadcast_batch(left.shape[:-2], right.shape[:-2])
    (m, k), n, count = left.shape[-2:], right.shape[-1], math.prod(batch)
    # A matrix shared by the whole batch makes one large product, and gets one gradient.
    if math.prod(right.shape[:-2]) == 1:
        result = multiply(left, right.reshape(k, n).mT, *rest)[0]
    elif math.prod(left.shape[:-2]) == 1 and (left.requires_grad or n == 1):
        result = multiply(right.mT, left.reshape(m, k), *rest)[0].mT.contiguous()
    else:
        left = left.expand(*batch, m, k).reshape(count, m, k)
        right = right.expand(*batch, k, n).reshape(count, k, n)
        result = multiply(left, right.mT, *rest)[0]
    return result.view(*batch, m, n)


def _broadcast_batch(left: torch.Size, right: torch.Size) -> torch.Size:
    if left == right:
        return left
    pairs = zip(reversed(left), reversed(right), strict=False)
    if any(one != two and one != 1 and two != 1 for one, two in pairs):
        expected = f"have batch dimensions that broadcast with {list(left)}"
        raise bad_argument("matmul", "other", expected, list(right))
    batch: torch.Size = torch.broadcast_shapes(left, right)
    return batch


def _added(
    op: str,
    addend: Tensor | None,
    left: Tensor,
    right: Tensor,
    beta: float,
    alpha: float,
    out_dtype: torch.dtype | None,
    out: Tensor | None,
    algorithm: str | None,
) -> Tensor:
    out_dtype = wider_dtype(op, out_dtype, left)
    bias, residual = None, None
    if addend is not None:
        shape, dtype = (*left.shape[:-1], right.shape[-1]), out_dtype or left.dtype
        check_dtype(op, "input", addend, left.dtype, dtype)
        check_broadcasts(op, "input", addend, shape)
        if addend.dtype != dtype:
            addend = addend.to(dtype)
        if beta == 1 and addend.shape in (shape[-1:], (1, shape[-1]), (1, 1, shape[-1])):
            bias = addend.flatten()
        else:
            residual = addend.expand(shape)
    if alpha == 0:  # As in BLAS, the factors are then not read.
        left, right = left[..., :0], right[..., :0, :]
    scales = float(alpha), float(beta)
    args = left, right.mT, bias, residual, *scales, None, False, out_dtype, algorithm
    if out is None:
        return product(*args)[0]
    inputs = (left, right) if addend is None else (left, right, addend)
    return into(op, out, lambda multiply: multiply(*args)[0], *inputs)


def _check_matrices(
    op: str, dimensions: int, left_name: str, left: Tensor, right_name: str, right: Tensor
) -> None:
    for argument, factor in ((left_name, left), (right_name, right)):
        if factor.dim() != dimensions:
            expected = "be a matrix" if dimensions == 2 else "be a batch of matrices"
            raise bad_argument(op, argument, expected, f"shape {list(factor.shape)}")
    if dimensions == 3 and left.shape[0] != right.shape[0]:
        expected = f"have {left.shape[0]} matrices, as `{left_name}` has"
        raise bad_argument(op, right_name, expected, f"shape {list(right.shape)}")
    _check_factors(op, left_name, left, right_name, right)


def _check_factors(op: str, left_name: str, left: Tensor, right_name: str, right: Tensor) -> None:
    for argument, factor in ((left_name, left), (right_name, right)):
        if factor.dim() == 0:
            raise bad_argument(op, argument, "have at least 1 dimension", "a scalar")
    check_dtype(op, right_name, right, left.dtype)
    if left.shape[-1] != right.shape[-min(right.dim(), 2)]:
        expected = f"have {left.shape[-1]} rows, since `{left_name}` has shape {list(left.shape)}"
        raise bad_argument(op, right_name, expected, f"shape {list(right.shape)}")
