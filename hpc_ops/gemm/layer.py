"""`linear`: torch's argument rules, and the fused keywords, mapped onto the product op."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hpc_ops.gemm.planning import ALGORITHMS, SPECIALISTS
from hpc_ops.gemm.product import product
from hpc_ops.gemm.widening import widened, wider_dtype
from hpc_ops.runtime.activations import activation_named
from hpc_ops.runtime.errors import bad_argument, check_broadcasts, check_dtype
from hpc_ops.runtime.routing import public


def _stock_linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    activate = activation_named("linear", activation).stock
    out = widened("linear", F.linear, out_dtype, input, weight, bias)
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
    out_dtype: torch.dtype | None = None,
    algorithm: str | None = None,
) -> Tensor:
    """`activation(input @ weight.T + bias + residual)`; a drop-in for `F.linear`."""
    if out_dtype is not None:
        out_dtype = wider_dtype("linear", out_dtype, input)
    if weight.dim() != 2 or (bias is not None and (bias.dim() != 1 or bias.numel() == 1)):
        return _irregular_linear(input, weight, bias, residual, activation, out_dtype, algorithm)
    return _regular_linear(input, weight, bias, residual, activation, out_dtype, algorithm)


def _regular_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str | None,
    out_dtype: torch.dtype | None,
    algorithm: str | None,
) -> Tensor:
    if out_dtype is not None and bias is not None:
        check_dtype("linear", "bias", bias, x.dtype, out_dtype)
        bias = bias.to(out_dtype)
    if residual is not None:
        shape = (*x.shape[:-1], weight.shape[0])
        if residual.dtype != (out_dtype or x.dtype):
            check_broadcasts("linear", "residual", residual, shape)
            return _with_promotion(x, weight, bias, residual, activation, out_dtype, algorithm)
        if residual.shape != shape:
            check_broadcasts("linear", "residual", residual, shape)
            residual = residual.expand(shape)
    keep = (
        activation is not None
        and activation_named("linear", activation).saves_input
        and torch.is_grad_enabled()
        and any(t is not None and t.requires_grad for t in (x, weight, bias, residual))
    )
    return product(x, weight, bias, residual, 1.0, 1.0, activation, keep, out_dtype, algorithm)[0]


def _with_promotion(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor,
    activation: str | None,
    out_dtype: torch.dtype | None,
    algorithm: str | None,
) -> Tensor:
    """A residual of another dtype, such as an fp32 residual stream under autocast."""
    if (
        residual.dim()
        and torch.promote_types(out_dtype or x.dtype, residual.dtype) == torch.float32
    ):
        wide = wider_dtype("linear", torch.float32, x)
        return _regular_linear(x, weight, bias, residual.float(), activation, wide, algorithm)
    plain = _regular_linear(x, weight, bias, None, None, out_dtype, algorithm)
    return activation_named("linear", activation).stock(plain + residual)


def _irregular_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str | None,
    out_dtype: torch.dtype | None,
    algorithm: str | None,
) -> Tensor:
    """A vector for a weight, or a bias that broadcasts."""
    if weight.dim() not in (1, 2):
        raise bad_argument("linear", "weight", "have 1 or 2 dimensions", list(weight.shape))
    shape = (*x.shape[:-1], *weight.shape[:-1])
    for argument, addend in (("bias", bias), ("residual", residual)):
        if addend is not None:
            check_broadcasts("linear", argument, addend, shape)
    options = activation, out_dtype, algorithm
    if weight.dim() == 1:
        bias, residual = (None if t is None else t.unsqueeze(-1) for t in (bias, residual))
        return _irregular_linear(x, weight.unsqueeze(0), bias, residual, *options).squeeze(-1)
    if bias is not None and bias.shape != shape[-1:]:
        # A scalar too, whose gradient would otherwise be a sum of rounded column sums.
        check_dtype("linear", "bias", bias, x.dtype, out_dtype or x.dtype)
        bias = bias.to(out_dtype or x.dtype)
        residual = bias if residual is None else bias.expand(shape) + residual
        bias = None
    return _regular_linear(x, weight, bias, residual, *options)
