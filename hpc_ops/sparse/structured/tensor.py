"""The holder of a compressed matrix's parts."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from hpc_ops.runtime.errors import bad_argument
from hpc_ops.sparse.structured.conversion import expand_op, run
from hpc_ops.sparse.structured.layout import stored_layout


@dataclass(eq=False, repr=False)
class CompressedTensor:
    """A matrix, or a batch of them, that keeps half of each group of neighbours in a row."""

    # docs/sparse_linear.md describes both.
    values: Tensor
    metadata: Tensor
    rows: int
    columns: int

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.values.shape[:-5], self.rows, self.columns))

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def pattern(self) -> str:
        return stored_layout(self.values).pattern

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.metadata.nbytes

    def to_dense(self) -> Tensor:
        parts = self.values, self.metadata, self.rows, self.columns
        return run("sparse.to_dense", expand_op, *parts)

    def to(self, *args: Any, **kwargs: Any) -> "CompressedTensor":
        """As `Tensor.to`: to another device, or from one float dtype to another."""
        values = self.values.to(*args, **kwargs)
        if values.is_floating_point() != self.values.is_floating_point():
            expected = f"be of the same kind as {self.dtype}, since INT8 has a layout of its own"
            raise bad_argument("sparse.CompressedTensor.to", "dtype", expected, values.dtype)
        return replace(self, values=values, metadata=self.metadata.to(values.device))

    def __repr__(self) -> str:
        return (
            f"CompressedTensor({self.pattern}, shape={list(self.shape)}, dtype={self.dtype}, "
            f"device={self.device})"
        )


torch.export.register_dataclass(
    CompressedTensor, serialized_type_name="hpc_ops.sparse.CompressedTensor"
)
