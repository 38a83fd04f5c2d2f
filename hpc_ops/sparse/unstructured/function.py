"""The public product."""

from typing import Any

import torch
from torch import Tensor

from hpc_ops.runtime import config, plans
from hpc_ops.runtime.errors import bad_argument, check_choice
from hpc_ops.runtime.holders import planned_among, run
from hpc_ops.runtime.planner import without_config
from hpc_ops.runtime.routing import announce_reference, lowered, obstacle
from hpc_ops.sparse.unstructured.matrix import SparseMatrix
from hpc_ops.sparse.unstructured.ops import NAME, product
from hpc_ops.sparse.unstructured.pattern import Pattern, starts_of
from hpc_ops.sparse.unstructured.planning import ALGORITHMS
from hpc_ops.sparse.unstructured.sources import is_plain_sparse, stored

_TORCH_DTYPES = torch.float32, torch.float64, torch.complex64, torch.complex128
# From here on, cuSPARSE multiplies an unprepared matrix by a vector up to a sixth faster.
_CUSPARSE_ENTRIES = 2**22


@planned_among(*ALGORITHMS)
def mm(
    mat1: Tensor | SparseMatrix, mat2: Tensor, *reduce: Any, algorithm: str | None = None
) -> Tensor:
    """A sparse matrix times a dense matrix or vector, with gradients for both.

    Every other call that `torch.sparse.mm` takes goes to it.
    """
    if algorithm is not None:
        check_choice(NAME, "algorithm", without_config(algorithm), ALGORITHMS)
    if not isinstance(mat2, Tensor):
        raise bad_argument(NAME, "mat2", "be a tensor", type(mat2).__name__, TypeError)
    is_prepared = isinstance(mat1, SparseMatrix)
    if reduce or mat2.layout != torch.strided or not (is_prepared or is_plain_sparse(mat1)):
        announce_reference(NAME, "it is no sum over one sparse and one dense operand", (mat1, mat2))
        return torch.sparse.mm(mat1.to_csr() if is_prepared else mat1, mat2, *reduce)  # type: ignore[union-attr]
    shape = mat1.shape
    if mat2.dim() not in (1, 2) or mat2.shape[0] != shape[1]:
        expected = f"be a vector or matrix of {shape[1]} rows, since `mat1` has shape {list(shape)}"
        raise bad_argument(NAME, "mat2", expected, f"shape {list(mat2.shape)}")
    if isinstance(mat1, SparseMatrix):
        values, pattern, is_transposed = mat1.values, mat1.pattern, mat1.is_transposed
    else:
        layout, _, outer, inner, values, _ = stored(NAME, "mat1", mat1)
        if _suits_torch(values, mat2) or (algorithm is None and _suits_cusparse(mat1, mat2)):
            return torch.matmul(mat1, mat2)
        pattern = Pattern(
            starts_of(outer, shape[0]) if layout == torch.sparse_coo else outer, inner
        )
        is_transposed = layout == torch.sparse_csc
    values, dense = lowered(values, mat2 if mat2.dim() == 2 else mat2[:, None])
    out = run(
        NAME, product, values.dtype, values, dense, *pattern, shape[0], is_transposed, algorithm
    )
    return out if mat2.dim() == 2 else out.squeeze(1)


def _suits_torch(values: Tensor, dense: Tensor) -> bool:
    """torch's product beats the reference, but its gradient for the values may be made densely."""
    if values.requires_grad or values.dtype not in _TORCH_DTYPES or dense.dtype != values.dtype:
        return False
    reason = obstacle((values, dense))
    if reason is None and values.dtype != torch.float32:
        reason = f"there is no kernel for {values.dtype}"
    if reason is not None:
        announce_reference(NAME, reason, (values, dense))
    return reason is not None


def _suits_cusparse(matrix: Tensor, dense: Tensor) -> bool:
    """It has no fast backward, need not repeat its bits, and relies on checked indices."""
    suits = (
        matrix._nnz() >= _CUSPARSE_ENTRIES
        and (matrix.layout, matrix.dtype, dense.dtype) == (torch.sparse_csr, *[torch.float32] * 2)
        and dense.dim() == 1
        and dense.is_cuda
        and not (config.current.strict or matrix.requires_grad or dense.requires_grad)
        and not (torch.is_autocast_enabled("cuda") or torch.are_deterministic_algorithms_enabled())
        and not torch.cuda.is_current_stream_capturing()
    )
    if suits:
        plans.report(plans.Plan("cusparse", "it is faster unprepared", vendor=True, op=NAME))
    return suits
