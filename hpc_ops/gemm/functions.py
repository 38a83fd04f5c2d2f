"""`linear`, `matmul` and `addmm`: torch's argument rules, mapped onto the one product op."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from hpc_ops.gemm.planning import ALGORITHMS, SPECIALISTS
from hpc_ops.gemm.product import product
from hpc_ops.runtime.activations import activation_named
from hpc_ops.runtime.errors import bad_argument, check_broadcasts, check_dtype
from hpc_ops.runtime.routing import Unsupported, public

_OUT_IS_GIVEN = Unsupported("`out=` is given")


def _stock_linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    activate = activation_named("linear", activation).stock
    out = F.linear(input, weight, bias)
    if residual is not None:
        check_broadcasts("linear", "residual", residual, out.shape)
        out = out + residual
    return activate(out)


@public(_stock_linear, algorithms=ALGORITHMS, specialists=SPECIALISTS, autocast="lower")
def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    algorithm: str | None = None,
) -> Tensor | Unsupported:
    """`activation(input @ weight.T + bias + residual)`; a drop-in for `F.linear`."""
    if weight.dim() != 2 or (bias is not None and (bias.dim() != 1 or bias.numel() == 1)):
        return _irregular_linear(input, weight, bias, activation, residual, algorithm)
    return _regular_linear(input, weight, bias, activation, residual, algorithm)


def _regular_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
    algorithm: str | None,
) -> Tensor:
    if residual is not None:
        shape = (*x.shape[:-1], weight.shape[0])
        if residual.shape != shape:
            check_broadcasts("linear", "residual", residual, shape)
            residual = residual.expand(shape)
        if residual.dtype != x.dtype:
            # Type promotion keeps an fp32 residual stream in fp32, which the epilogue cannot.
            plain = _regular_linear(x, weight, bias, None, None, algorithm)
            return activation_named("linear", activation).stock(plain + residual)
    keep = (
        activation is not None
        and activation_named("linear", activation).saves_input
        and torch.is_grad_enabled()
        and any(t is not None and t.requires_grad for t in (x, weight, bias, residual))
    )
    return product(x, weight, bias, residual, 1.0, 1.0, activation, keep, None, algorithm)[0]


def _irregular_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
    algorithm: str | None,
) -> Tensor:
    """A vector for a weight, or a bias that broadcasts."""
    if weight.dim() not in (1, 2):
        raise bad_argument("linear", "weight", "have 1 or 2 dimensions", list(weight.shape))
    shape = (*x.shape[:-1], *weight.shape[:-1])
    for argument, addend in (("bias", bias), ("residual", residual)):
        if addend is not None:
            check_broadcasts("linear", argument, addend, shape)
    if weight.dim() == 1:
        bias, residual = (None if t is None else t.unsqueeze(-1) for t in (bias, residual))
        column = _irregular_linear(x, weight.unsqueeze(0), bias, activation, residual, algorithm)
        return column.squeeze(-1)
    if bias is not None and bias.shape != shape[-1:]:
        # A scalar too, whose gradient would otherwise be a sum of rounded column sums.
        check_dtype("linear", "bias", bias, x.dtype)
        residual = bias if residual is None else bias.expand(shape) + residual
        bias = None
    return _regular_linear(x, weight, bias, activation, residual, algorithm)


@public(torch.matmul, algorithms=ALGORITHMS, specialists=SPECIALISTS, autocast="lower")
def matmul(
    input: Tensor, other: Tensor, *, out: Tensor | None = None, algorithm: str | None = None
) -> Tensor | Unsupported:
    """A drop-in for `torch.matmul`: vectors, matrices and broadcast batches."""
    if out is not None:
        return _OUT_IS_GIVEN
    _check_factors("matmul", "input", input, "other", other)
    if other.dim() == 1:
        return _times_transposed(input, other.unsqueeze(0), algorithm).squeeze(-1)
    if other.dim() == 2:
        return _times_transposed(input, other.mT, algorithm)
    if input.dim() == 1:
        return _times_transposed(other.mT, input.unsqueeze(0), algorithm).squeeze(-1)
    return _batched(input, other, algorithm)


def _batched(left: Tensor, right: Tensor, algorithm: str | None) -> Tensor:
    batch = left.shape[:-2]
    if batch != right.shape[:-2]:
        pairs = zip(reversed(batch), reversed(right.shape[:-2]), strict=False)
        if any(one != two and one != 1 and two != 1 for one, two in pairs):
            expected = f"have batch dimensions that broadcast with {list(batch)}"
            raise bad_argument("matmul", "other", expected, list(right.shape[:-2]))
        batch = torch.broadcast_shapes(batch, right.shape[:-2])
    (m, k), n, count = left.shape[-2:], right.shape[-1], math.prod(batch)
    # A matrix shared by the whole batch makes one large product, and gets one gradient.
    if math.prod(right.shape[:-2]) == 1:
        out = _times_transposed(left, right.reshape(k, n).mT, algorithm)
    elif math.prod(left.shape[:-2]) == 1 and (left.requires_grad or n == 1):
        out = _times_transposed(right.mT, left.reshape(m, k), algorithm).mT.contiguous()
    else:
        left = left.expand(*batch, m, k).reshape(count, m, k)
        right = right.expand(*batch, k, n).reshape(count, k, n)
        out = _times_transposed(left, right.mT, algorithm)
    return out.view(*batch, m, n)


@public(torch.addmm, algorithms=ALGORITHMS, specialists=SPECIALISTS, autocast="lower")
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
) -> Tensor | Unsupported:
    """`beta * input + alpha * mat1 @ mat2`; a drop-in for `torch.addmm`."""
    if out is not None:
        return _OUT_IS_GIVEN
    for argument, matrix in (("mat1", mat1), ("mat2", mat2)):
        if matrix.dim() != 2:
            raise bad_argument("addmm", argument, "be a matrix", f"shape {list(matrix.shape)}")
    _check_factors("addmm", "mat1", mat1, "mat2", mat2)
    shape = (mat1.shape[0], mat2.shape[1])
    check_dtype("addmm", "input", input, mat1.dtype, out_dtype or mat1.dtype)
    input = input.to(out_dtype or mat1.dtype)
    check_broadcasts("addmm", "input", input, shape)
    if alpha == 0:  # As in BLAS, the factors are then not read.
        mat1, mat2 = mat1[:, :0], mat2[:0]
    bias, residual = None, None
    if beta == 1 and input.shape in (shape[1:], (1, shape[1])):
        bias = input.flatten()
    else:
        residual = input.expand(shape)
    scales = float(alpha), float(beta)
    return product(mat1, mat2.mT, bias, residual, *scales, None, False, out_dtype, algorithm)[0]


def _check_factors(op: str, left_name: str, left: Tensor, right_name: str, right: Tensor) -> None:
    for argument, factor in ((left_name, left), (right_name, right)):
        if factor.dim() == 0:
            raise bad_argument(op, argument, "have at least 1 dimension", "a scalar")
    check_dtype(op, right_name, right, left.dtype)
    if left.shape[-1] != right.shape[-min(right.dim(), 2)]:
        expected = f"have {left.shape[-1]} rows, since `{left_name}` has shape {list(left.shape)}"
        raise bad_argument(op, right_name, expected, f"shape {list(right.shape)}")


def _times_transposed(left: Tensor, right: Tensor, algorithm: str | None) -> Tensor:
    return product(left, right, None, None, 1.0, 1.0, None, False, None, algorithm)[0]
