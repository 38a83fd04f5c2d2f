"""A sparse matrix with all that its products can reuse."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from hpc_ops.runtime.errors import check_shape
from hpc_ops.sparse.unstructured.pattern import Pattern, spread


@dataclass(frozen=True, eq=False, repr=False)
class SparseMatrix:
    """Made by `prepare`. `values` is an ordinary tensor, row by row of the matrix as prepared."""

    values: Tensor
    pattern: Pattern
    is_transposed: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        assert self.pattern.column_starts is not None
        rows, columns = self.pattern.starts.shape[0] - 1, self.pattern.column_starts.shape[0] - 1
        return (columns, rows) if self.is_transposed else (rows, columns)

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    @property
    def device(self) -> torch.device:
        return self.values.device

    def __repr__(self) -> str:
        return (
            f"SparseMatrix({self.shape}, {len(self.values)} entries, {self.dtype}, {self.device})"
        )

    def with_values(self, values: Tensor) -> "SparseMatrix":
        """The same pattern with other values, such as a parameter. Nothing is copied."""
        check_shape("SparseMatrix.with_values", "values", values, self.pattern.columns.shape)
        return SparseMatrix(values, self.pattern, self.is_transposed)

    def t(self) -> "SparseMatrix":
        """The transpose, which shares the values."""
        return SparseMatrix(self.values, self.pattern, not self.is_transposed)

    def to(self, *args: Any, **kwargs: Any) -> "SparseMatrix":
        """As `Tensor.to`. A dtype applies to the values."""
        values = self.values.to(*args, **kwargs)
        pattern = pytree.tree_map_only(Tensor, lambda part: part.to(values.device), self.pattern)
        return replace(self, values=values, pattern=pattern)

    def indices(self) -> Tensor:
        """The row and the column of each value, as int64 of shape [2, entries]."""
        places = spread(self.pattern.starts, len(self.values)), self.pattern.columns.long()
        return torch.stack(places[::-1] if self.is_transposed else places)

    def to_csr(self) -> Tensor:
        starts, columns, values = self._compressed()
        return torch.sparse_csr_tensor(starts, columns, values, self.shape, check_invariants=False)

    def to_csc(self) -> Tensor:
        return self.t().to_csr().t()

    def to_coo(self) -> Tensor:
        starts, columns, values = self._compressed()
        places = torch.stack([spread(starts, len(columns)), columns.long()])
        return torch.sparse_coo_tensor(
            places, values, self.shape, check_invariants=False, is_coalesced=True
        )

    def to_dense(self) -> Tensor:
        return self.values.new_zeros(self.shape).index_put(tuple(self.indices()), self.values)

    def _compressed(self) -> tuple[Tensor, Tensor, Tensor]:
        """Copies, so that nothing done to a torch tensor reaches the pattern."""
        starts, columns, _, column_starts, rows, _, order, *_ = self.pattern
        if not self.is_transposed:
            return starts.clone(), columns.to(starts.dtype, copy=True), self.values.clone()
        assert column_starts is not None and rows is not None
        return column_starts.clone(), rows.to(starts.dtype, copy=True), self.values[order]


def _flatten_with_keys(matrix: SparseMatrix) -> tuple[list[tuple[Any, Any]], bool]:
    parts = [(pytree.GetAttrKey(name), getattr(matrix, name)) for name in ("values", "pattern")]
    return parts, matrix.is_transposed


pytree._register_namedtuple(Pattern, serialized_type_name="hpc_ops.sparse.Pattern")
pytree.register_pytree_node(
    SparseMatrix,
    lambda matrix: ([matrix.values, matrix.pattern], matrix.is_transposed),
    lambda parts, is_transposed: SparseMatrix(*parts, is_transposed),  # type: ignore[call-arg]
    serialized_type_name="hpc_ops.sparse.SparseMatrix",
    flatten_with_keys_fn=_flatten_with_keys,
)
