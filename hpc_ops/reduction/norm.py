"""LayerNorm and RMSNorm, alone or fused with the residual sum before them."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from hpc_ops.reduction import norm_ops, norm_reference
from hpc_ops.reduction.tiling import ALGORITHMS
from hpc_ops.runtime import config
from hpc_ops.runtime.errors import bad_argument, check_shape
from hpc_ops.runtime.routing import FLOAT_DTYPES, HALF_DTYPES, Unsupported, public, widening_of

# What torch uses for 16-bit inputs too, since it computes them in fp32.
_DEFAULT_RMS_EPS = torch.finfo(torch.float32).eps
_LAYER_NORM_AUTOCAST = widening_of("layer_norm")
_RMS_NORM_AUTOCAST = widening_of("rms_norm")
_FUSED_CASTS = Unsupported("the compiler fuses autocast's casts into its own norm")


@public(norm_reference.layer_norm, algorithms=ALGORITHMS, autocast=_LAYER_NORM_AUTOCAST)
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    algorithm: str | None = None,
) -> Tensor | Unsupported:
    """`torch.nn.functional.layer_norm`. With a 16-bit input, `weight` and `bias` may be fp32."""
    dims = _count_dims("layer_norm", input, normalized_shape)
    if _is_left_to_compiler(input.dtype, algorithm):
        return _FUSED_CASTS
    return norm_ops.layer_norm(input, weight, bias, dims, eps, algorithm)


@public(F.rms_norm, algorithms=ALGORITHMS, autocast=_RMS_NORM_AUTOCAST)
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    algorithm: str | None = None,
) -> Tensor | Unsupported:
    """`torch.nn.functional.rms_norm`. The result has the input's dtype, whatever the weight's."""
    dims = _count_dims("rms_norm", input, normalized_shape)
    if _is_left_to_compiler(input.dtype, algorithm):
        return _FUSED_CASTS
    if weight is not None and weight.dtype != input.dtype:
        if weight.dtype not in FLOAT_DTYPES:
            return Unsupported(f"there is no kernel for a weight of {weight.dtype}")
        weight = weight.float()
    eps = _DEFAULT_RMS_EPS if eps is None else eps
    return norm_ops.rms_norm(input, weight, None, dims, eps, algorithm)


@public(norm_reference.add_layer_norm, algorithms=ALGORITHMS)
def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    algorithm: str | None = None,
) -> tuple[Tensor, Tensor] | Unsupported:
    """Returns `(layer_norm(x + residual), x + residual)`, from one kernel.

    `residual` has the shape of `x`. The norm is over the dimensions of `weight` or `bias`, or
    over the last one if there is neither.
    """
    shape = norm_reference.implied_shape(x, weight, bias)
    dims = _count_dims("add_layer_norm", x, shape)
    if x.dtype != residual.dtype or (_LAYER_NORM_AUTOCAST and _autocast_widens(x, weight, bias)):
        check_shape("add_layer_norm", "residual", residual, x.shape)
        total = x + residual
        return layer_norm(total, shape, weight, bias, eps, algorithm=algorithm), total
    if _is_left_to_compiler(x.dtype, algorithm):
        return _FUSED_CASTS
    return norm_ops.add_layer_norm(x, residual, weight, bias, dims, eps, algorithm)


@public(norm_reference.add_rms_norm, algorithms=ALGORITHMS)
def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    algorithm: str | None = None,
) -> tuple[Tensor, Tensor] | Unsupported:
    """Returns `(rms_norm(x + residual), x + residual)`, from one kernel.

    `residual` has the shape of `x`. The norm is over the dimensions of `weight`, or over the last
    one if there is none.
    """
    shape = norm_reference.implied_shape(x, weight, None)
    dims = _count_dims("add_rms_norm", x, shape)
    fusable = x.dtype == residual.dtype and (
        weight is None or weight.dtype in (x.dtype, torch.float32)
    )
    if not fusable or (_RMS_NORM_AUTOCAST and _autocast_widens(x)):
        check_shape("add_rms_norm", "residual", residual, x.shape)
        total = x + residual
        return rms_norm(total, shape, weight, eps, algorithm=algorithm), total
    if _is_left_to_compiler(x.dtype, algorithm):
        return _FUSED_CASTS
    eps = _DEFAULT_RMS_EPS if eps is None else eps
    return norm_ops.add_rms_norm(x, residual, weight, None, dims, eps, algorithm)


def _is_left_to_compiler(dtype: torch.dtype, algorithm: str | None) -> bool:
    """Under autocast, casts surround an fp32 norm. Left outside a kernel, they double the bytes."""
    return (
        dtype == torch.float32
        and torch.is_autocast_enabled("cuda")
        and torch.compiler.is_compiling()
        and algorithm is None
        and not config.current.strict
    )


def _autocast_widens(*tensors: Tensor | None) -> bool:
    """Whether autocast would cast one of these between the sum and the norm."""
    return torch.is_autocast_enabled("cuda") and any(
        tensor is not None and tensor.is_cuda and tensor.dtype in HALF_DTYPES for tensor in tensors
    )


def _count_dims(op: str, input: Tensor, normalized_shape: Sequence[int]) -> int:
    if not isinstance(normalized_shape, (tuple, list)):
        kind = type(normalized_shape).__name__
        raise bad_argument(op, "normalized_shape", "be a tuple of ints", kind, TypeError)
    dims = len(normalized_shape)
    if dims == 0:
        raise bad_argument(op, "normalized_shape", "have at least one dimension", "[]")
    if [*input.shape][-dims:] != [*normalized_shape]:
        # torch's RMSNorm alone has another type for an input of too few dimensions.
        error = ValueError if op == "rms_norm" and input.dim() < dims else RuntimeError
        expected = f"end in the normalized dimensions {list(normalized_shape)}"
        argument = "x" if op.startswith("add_") else "input"
        raise bad_argument(op, argument, expected, list(input.shape), error)
    return dims
