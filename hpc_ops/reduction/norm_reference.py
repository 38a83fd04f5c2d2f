"""LayerNorm and RMSNorm in stock torch: for calls without a kernel, and for higher derivatives."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from hpc_ops.runtime.errors import check_shape
from hpc_ops.runtime.routing import HALF_DTYPES


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """torch's function, which takes fp32 parameters with a 16-bit input only on the CPU."""
    parameter = bias if weight is None else weight
    mixed = input.dtype in HALF_DTYPES and getattr(parameter, "dtype", None) == torch.float32
    if mixed and input.is_cuda and not torch.is_autocast_enabled("cuda"):
        return F.layer_norm(input.float(), normalized_shape, weight, bias, eps).to(input.dtype)
    return F.layer_norm(input, normalized_shape, weight, bias, eps)


def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    check_shape("add_layer_norm", "residual", residual, x.shape)
    total = x + residual
    return layer_norm(total, implied_shape(x, weight, bias), weight, bias, eps), total


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float | None = None
) -> tuple[Tensor, Tensor]:
    check_shape("add_rms_norm", "residual", residual, x.shape)
    total = x + residual
    return F.rms_norm(total, list(implied_shape(x, weight, None)), weight, eps), total


def implied_shape(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> torch.Size:
    """What the fused ops normalise over: the parameters' dimensions, or else the last one."""
    parameter = bias if weight is None else weight
    return x.shape[-1:] if parameter is None else parameter.shape


def forward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, dims: int, eps: float, centered: bool
) -> Tensor:
    result, _ = _standardize(x, dims, eps, centered)
    if weight is not None:
        result = result * weight
    if bias is not None:
        result = result + bias
    return result.to(x.dtype)


def backward(
    grad: Tensor,
    grad_total: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    dims: int,
    eps: float,
    centered: bool,
    weight_dtype: torch.dtype | None,
    bias_dtype: torch.dtype | None,
    algorithm: str | None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    row = tuple(range(-dims, 0))
    standard, scale = _standardize(x, dims, eps, centered)
    grad = grad.to(standard.dtype)
    weighted = grad if weight is None else grad * weight
    grad_x = weighted - standard * (weighted * standard).mean(row, keepdim=True)
    if centered:
        grad_x = grad_x - weighted.mean(row, keepdim=True)
    grad_x = grad_x * scale
    if grad_total is not None:
        grad_x = grad_x + grad_total
    shape = x.shape[-dims:]
    return (
        grad_x.to(x.dtype),
        None if weight_dtype is None else (grad * standard).sum_to_size(shape).to(weight_dtype),
        None if bias_dtype is None else grad.sum_to_size(shape).to(bias_dtype),
    )


def _standardize(x: Tensor, dims: int, eps: float, centered: bool) -> tuple[Tensor, Tensor]:
    """The rows before weight and bias, and the factor that scaled each, in fp32 at least."""
    row = tuple(range(-dims, 0))
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    if centered:
        x = x - x.mean(row, keepdim=True)
        x = x - x.mean(row, keepdim=True)  # What rounding the first mean left behind.
    scale = torch.rsqrt(x.square().mean(row, keepdim=True) + eps)
    return x * scale, scale
