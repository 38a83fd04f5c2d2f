"""Reads the arrays of torch's sparse tensors."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpc_ops.runtime.errors import bad_argument
from hpc_ops.sparse.unstructured import validation

_LAYOUTS = torch.sparse_csr, torch.sparse_csc, torch.sparse_coo


class Stored(NamedTuple):
    layout: torch.layout
    shape: tuple[int, int]
    # Offsets and indices, or for coordinates the rows and the columns.
    outer: Tensor
    inner: Tensor
    values: Tensor
    is_sorted: bool

    def check(self, op: str, argument: str) -> None:
        if self.values.shape != self.inner.shape or self.inner.dim() != 1:
            sizes = f"{list(self.values.shape)} values for {list(self.inner.shape)} indices"
            raise bad_argument(op, argument, "have a value for each entry", sizes)
        indices = op, argument, self.outer, self.inner, self.shape
        if self.layout == torch.sparse_coo:
            validation.check_coordinates(*indices, self.is_sorted)
        else:
            validation.check_compressed(*indices, self.layout == torch.sparse_csr)


def is_plain_sparse(matrix: Any) -> bool:
    """Whether it is one matrix of scalars, in a layout that the kernels serve."""
    is_sparse = isinstance(matrix, Tensor) and matrix.layout in _LAYOUTS
    return is_sparse and matrix.dim() == 2 and matrix.dense_dim() == 0


def stored(op: str, argument: str, matrix: Tensor) -> Stored:
    """The tensor's own arrays, checked. Gradients pass through the values."""
    layout, shape = matrix.layout, (matrix.shape[0], matrix.shape[1])
    validation.check_size(op, argument, shape, matrix._nnz())
    if layout == torch.sparse_csr:
        outer, inner, values = matrix.crow_indices(), matrix.col_indices(), matrix.values()
    elif layout == torch.sparse_csc:
        outer, inner, values = matrix.ccol_indices(), matrix.row_indices(), matrix.values()
    else:
        (outer, inner), values = matrix._indices(), matrix._values()
    is_coo = layout == torch.sparse_coo
    source = Stored(layout, shape, outer, inner, values, is_coo and matrix.is_coalesced())
    validation.once(lambda: source.check(op, argument), (layout, shape), outer, inner)
    if not is_coo:
        return source
    # Only a coalesced tensor gives its values a gradient.
    matrix = matrix.coalesce()
    rows, columns = matrix.indices()
    return Stored(layout, shape, rows, columns, matrix.values(), True)
