"""`out=`: the kernel writes straight into the caller's tensor where it safely can."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hpc_ops.gemm.product import product
from hpc_ops.runtime import routing
from hpc_ops.runtime.errors import bad_argument, check_dtype
from hpc_ops.runtime.layout import PACK_BYTES

# Takes the product op's arguments, and gives its outputs.
Multiply = Callable[..., tuple[Tensor, Tensor | None]]


def into(op: str, out: Tensor, compute: Callable[[Multiply], Tensor], *inputs: Tensor) -> Tensor:
    """`compute(multiply)` calls `multiply` once, and its result ends up in `out`."""
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (out, *inputs)):
        raise bad_argument(op, "out", "be None, since a tensor requires grad", "a tensor")
    if routing.is_traced() or not _is_writable(out, inputs):
        return _copied(op, out, compute(product))

    def multiply(*args: Any) -> tuple[Tensor, Tensor | None]:
        result, _ = product.outputs(*args)
        if (result.numel(), result.dtype) == (out.numel(), out.dtype):
            result = out.view(result.shape)
        product.kernel((result, None), *args)
        return result, None

    result = compute(multiply)
    if result.data_ptr() != out.data_ptr():
        return _copied(op, out, result)
    if result.shape != out.shape:
        return _copied(op, out, result.clone())
    torch.autograd.graph.increment_version(out)
    return out


def _is_writable(out: Tensor, inputs: tuple[Tensor, ...]) -> bool:
    storage = out.untyped_storage().data_ptr()
    return (
        out.is_cuda
        and out.is_contiguous()
        and out.data_ptr() % PACK_BYTES == 0
        and all(tensor.untyped_storage().data_ptr() != storage for tensor in inputs)
    )


def _copied(op: str, out: Tensor, result: Tensor) -> Tensor:
    check_dtype(op, "out", out, result.dtype)
    # An `out=` op, so that torch's own rules for resizing apply.
    return torch.mul(result, 1, out=out)
