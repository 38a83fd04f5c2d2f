"""Brings a torch or SciPy matrix into sorted, compressed rows, and adds what products reuse."""

from typing import Any

import torch
from torch import Tensor

from hpc_ops.runtime.errors import bad_argument
from hpc_ops.sparse.unstructured.matrix import SparseMatrix
from hpc_ops.sparse.unstructured.pattern import spread, starts_of, with_transpose
from hpc_ops.sparse.unstructured.sorted_tiles import with_sorted_tiles
from hpc_ops.sparse.unstructured.sources import Stored, is_plain_sparse, stored
from hpc_ops.sparse.unstructured.validation import check_size

_NAME = "sparse.prepare"
_SCIPY_LAYOUTS = {"csr": torch.sparse_csr, "csc": torch.sparse_csc}


def prepare(
    matrix: Any, *, device: torch.device | str | None = None, dtype: torch.dtype | None = None
) -> SparseMatrix:
    """Validates a torch CSR, CSC or COO tensor, or any SciPy sparse matrix, and plans its products.

    Entries at the same place are summed. The values are a copy, through which gradients reach
    `matrix`. This waits for the device, so it belongs outside compiled code and CUDA graphs.
    """
    if isinstance(matrix, SparseMatrix):
        return matrix.to(device=device, dtype=dtype)
    source = stored(_NAME, "matrix", matrix) if is_plain_sparse(matrix) else _from_scipy(matrix)
    rows, columns, values = _sorted_entries(source, device)
    pattern = with_transpose(starts_of(rows, source.shape[0]), rows, columns, source.shape[1])
    return SparseMatrix(
        values.to(dtype or values.dtype, copy=True),
        with_sorted_tiles(pattern, rows, source.shape[1]),
    )


def _from_scipy(matrix: Any) -> Stored:
    if not hasattr(matrix, "tocoo"):
        got = type(matrix).__name__
        if isinstance(matrix, Tensor):
            got = f"a {matrix.layout} tensor of shape {list(matrix.shape)}"
        expected = "be a 2-D CSR, CSC or COO tensor of scalars, or a SciPy sparse matrix"
        raise bad_argument(_NAME, "matrix", expected, got, TypeError)
    check_size(_NAME, "matrix", matrix.shape, matrix.nnz)
    if layout := _SCIPY_LAYOUTS.get(matrix.format):
        arrays = matrix.indptr, matrix.indices, matrix.data
    else:
        matrix = matrix.tocoo()
        layout, arrays = torch.sparse_coo, (matrix.row, matrix.col, matrix.data)
    outer, inner, values = (torch.from_numpy(array.copy()) for array in arrays)
    shape = int(matrix.shape[0]), int(matrix.shape[1])
    source = Stored(layout, shape, outer, inner, values, False)
    source.check(_NAME, "matrix")
    return source


def _sorted_entries(source: Stored, device: Any) -> tuple[Tensor, Tensor, Tensor]:
    rows, columns, values = (t.to(device) for t in (source.outer, source.inner, source.values))
    if source.layout != torch.sparse_coo:
        rows = spread(rows, len(columns))
    if source.layout == torch.sparse_csc:
        rows, columns = columns, rows
    width = source.shape[1]
    places = rows.long() * width + columns
    if (places.diff() > 0).all():
        return rows, columns, values
    places, targets = places.unique(return_inverse=True)
    sums = values.new_zeros(len(places)).index_put((targets,), values, accumulate=True)
    return places // width, places % width, sums
