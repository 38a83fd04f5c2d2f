"""The public functions: torch's signatures, result dtypes and autocast rules."""

import operator
import warnings

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn._reduction import legacy_get_string

from hpc_ops.probability import loss_ops, softmax_ops
from hpc_ops.probability.plans import ALGORITHMS
from hpc_ops.runtime.errors import bad_argument
from hpc_ops.runtime.op import Op
from hpc_ops.runtime.routing import FLOAT_DTYPES, Unsupported, public


@public(F.softmax, algorithms=ALGORITHMS)
def softmax(
    input: Tensor,
    dim: int | None = None,
    _stacklevel: int = 3,
    dtype: torch.dtype | None = None,
    *,
    algorithm: str | None = None,
) -> Tensor | Unsupported:
    """`torch.nn.functional.softmax`. `dtype=torch.float32` widens inside the kernel."""
    return _normalize(softmax_ops.softmax, input, dim, _stacklevel, dtype, algorithm)


@public(F.log_softmax, algorithms=ALGORITHMS)
def log_softmax(
    input: Tensor,
    dim: int | None = None,
    _stacklevel: int = 3,
    dtype: torch.dtype | None = None,
    *,
    algorithm: str | None = None,
) -> Tensor | Unsupported:
    """`torch.nn.functional.log_softmax`. `dtype=torch.float32` widens inside the kernel."""
    return _normalize(softmax_ops.log_softmax, input, dim, _stacklevel, dtype, algorithm)


def _normalize(
    op: Op,
    x: Tensor,
    dim: int | None,
    stacklevel: int,
    dtype: torch.dtype | None,
    algorithm: str | None,
) -> Tensor | Unsupported:
    if dtype is None:
        widen = _is_autocast(x)
    elif dtype not in FLOAT_DTYPES:
        return Unsupported(f"there is no kernel for {dtype}")
    elif not (widen := dtype == torch.float32):
        x = x.to(dtype)
    if dim is None:
        dim = 0 if x.dim() in (0, 1, 3) else 1
        message = f"Implicit dimension choice for {op.name} has been deprecated. Pass dim={dim}."
        warnings.warn(message, stacklevel=stacklevel + 1)
    elif not isinstance(dim, int):
        if not hasattr(dim, "__index__"):
            raise bad_argument(op.name, "dim", "be an int", type(dim).__name__, TypeError)
        dim = operator.index(dim)
    return op(x, dim, widen, algorithm)


@public(F.cross_entropy, algorithms=ALGORITHMS)
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    algorithm: str | None = None,
) -> Tensor | Unsupported:
    """`torch.nn.functional.cross_entropy`, computed in fp32 with no copy of the logits.

    With 16-bit logits, `weight` may be fp32.
    """
    if size_average is not None or reduce is not None:
        reduction = legacy_get_string(size_average, reduce)
    if not isinstance(target, Tensor):
        kind = type(target).__name__
        raise bad_argument("cross_entropy", "target", "be a tensor", kind, TypeError)
    dtype = input.dtype
    if has_probabilities := target.is_floating_point():
        for factor in (target, weight):
            if factor is not None:
                dtype = torch.promote_types(dtype, factor.dtype)
        if dtype not in FLOAT_DTYPES:
            return Unsupported(f"there is no kernel for {dtype}")
        if weight is not None and not weight.is_floating_point():
            weight = weight.to(dtype)
    if _is_autocast(input):
        dtype = torch.float32

    dims = input.dim()
    dim = 1 if dims > 1 else 0
    # A sequence model's transposed logits, or channels-last ones, are rows as they lie.
    if dims > 2 and input.stride(1) == 1:
        loss_ops.check_target(input, target, dim)
        input, dim = input.movedim(1, -1), dims - 1
        if has_probabilities:
            target = target.movedim(1, -1)
    # torch takes a negative smoothing for none.
    smoothing = label_smoothing if label_smoothing > 0 else 0.0
    return loss_ops.cross_entropy(
        input, target, weight, dim, ignore_index, smoothing, reduction, dtype, algorithm
    )[0]


def _is_autocast(x: Tensor) -> bool:
    """Whether autocast asks for an fp32 result. The input is not cast: the kernels widen it."""
    return x.is_cuda and torch.is_autocast_enabled("cuda")
