"""Sees a tensor as [outer, length, inner] around one of its dimensions."""

from math import prod

from torch import Tensor

from hpc_ops.reduction.operands import rows_in_phase
from hpc_ops.runtime.errors import bad_argument
from hpc_ops.runtime.layout import aligned_copy
from hpc_ops.runtime.plans import Plan


def check_dim(op: str, dim: int, tensor: Tensor) -> None:
    dims = tensor.dim() or 1
    if not -dims <= dim < dims:
        raise bad_argument(op, "dim", f"be from {-dims} to {dims - 1}", dim, IndexError)


class Samples:
    """The sizes of a tensor that is not empty, and the way to hand such a tensor to a kernel."""

    __slots__ = ("_dims", "inner", "length", "outer")

    def __init__(self, tensor: Tensor, dim: int) -> None:
        shape = tensor.shape or (1,)
        self._dims = dims = len(shape) - dim if dim >= 0 else -dim
        self.length = shape[dim]
        self.inner = 1 if dims == 1 else prod(shape[1 - dims :])
        self.outer = tensor.numel() // (self.length * self.inner)

    def rows(self, tensor: Tensor, plan: Plan) -> tuple[Tensor | None, int]:
        if plan.algorithm == "staged":
            return aligned_copy(tensor), self.length
        return rows_in_phase(tensor, self._dims, self.length * self.inner)
