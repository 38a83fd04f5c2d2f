"""Products with sparse matrices."""

# ruff: noqa: F401
from hpc_ops.sparse.structured.functions import compress, is_pruned, linear, prune
from hpc_ops.sparse.structured.model import SparsityReport, sparsify_model
from hpc_ops.sparse.structured.module import Linear
from hpc_ops.sparse.structured.tensor import CompressedTensor
from hpc_ops.sparse.unstructured.function import mm
from hpc_ops.sparse.unstructured.matrix import SparseMatrix
from hpc_ops.sparse.unstructured.preparation import prepare
