"""A transpose that moves the elements, so that the result is contiguous."""

from typing import Any

import torch
from torch import Tensor

from hpc_ops.elementwise import copying
from hpc_ops.runtime.errors import bad_argument, check_dtype
from hpc_ops.runtime.op import Gradient, Op
from hpc_ops.runtime.routing import FLOAT_DTYPES, Unsupported, public


def _outputs(x: Tensor, dim0: int, dim1: int, algorithm: str | None) -> Tensor:
    check_dtype("transpose_copy", "input", x, *FLOAT_DTYPES)
    shape, dims = list(x.shape), max(x.dim(), 1)
    for name, dim in (("dim0", dim0), ("dim1", dim1)):
        if not -dims <= dim < dims:
            expected = f"be from {-dims} to {dims - 1}"
            raise bad_argument("transpose_copy", name, expected, dim, IndexError)
    if shape:
        shape[dim0], shape[dim1] = shape[dim1], shape[dim0]
    return x.new_empty(size=shape)


def _kernel(y: Tensor, x: Tensor, dim0: int, dim1: int, algorithm: str | None) -> None:
    if y.numel():
        copying.copy(y, x.transpose(dim0, dim1), algorithm)


def _save(ctx: Any, inputs: Any, _: Tensor) -> None:
    ctx.dims = inputs[1:3]


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    # A view costs nothing, and whatever reads it next takes any strides.
    return grad.transpose(*ctx.dims), None, None, None


_transpose_copy = Op(
    "transpose_copy(Tensor input, int dim0, int dim1, str? algorithm) -> Tensor",
    outputs=_outputs,
    kernel=_kernel,
    reference=lambda x, dim0, dim1, _: torch.transpose_copy(x, dim0, dim1),
    gradient=Gradient(_save, _backward),
)


@public(torch.transpose_copy, algorithms=copying.ALGORITHMS)
def transpose_copy(
    input: Tensor, dim0: int, dim1: int, *, out: Tensor | None = None, algorithm: str | None = None
) -> Tensor | Unsupported:
    """`torch.transpose_copy`: `input.transpose(dim0, dim1)` as a new, contiguous tensor."""
    if out is not None:
        return Unsupported("`out` is given")
    return _transpose_copy(input, dim0, dim1, algorithm)
