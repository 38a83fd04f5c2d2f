"""`out_dtype=`: an fp32 result from 16-bit factors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hpc_ops.runtime.errors import bad_argument
from hpc_ops.runtime.routing import HALF_DTYPES


def wider_dtype(op: str, out_dtype: torch.dtype | None, factor: Tensor) -> torch.dtype | None:
    """The op's `out_dtype`, which is None unless it differs from the factors'."""
    if out_dtype in (None, factor.dtype):
        return None
    if factor.dtype not in HALF_DTYPES:
        raise bad_argument(op, "out_dtype", f"be {factor.dtype}", out_dtype)
    if out_dtype != torch.float32:
        raise bad_argument(op, "out_dtype", f"be {factor.dtype} or torch.float32", out_dtype)
    return out_dtype


def widened(
    op: str,
    stock: Callable[..., Tensor],
    out_dtype: torch.dtype | None,
    *tensors: Tensor | None,
    **keywords: Any,
) -> Tensor:
    """`stock` with an `out_dtype`, which torch has only on a GPU and cannot differentiate."""
    if out_dtype is None:
        return stock(*tensors, **keywords)
    factor = tensors[1]
    assert factor is not None
    if wider_dtype(op, out_dtype, factor):
        tensors = tuple(t if t is None else t.float() for t in tensors)
    if factor.is_meta:
        return stock(*tensors, **keywords)
    with torch.autocast(factor.device.type, enabled=False):
        return stock(*tensors, **keywords)
