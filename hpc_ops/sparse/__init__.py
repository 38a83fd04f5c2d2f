"""Products with sparse matrices."""

# ruff: noqa: F401
from hpc_ops.sparse.unstructured.function import mm
from hpc_ops.sparse.unstructured.matrix import SparseMatrix
from hpc_ops.sparse.unstructured.preparation import prepare
