"""The arguments of the sparse product's op, by name, and its formula in stock torch."""

from typing import NamedTuple

import torch
from torch import Tensor

from hpc_ops.quant.reference import without_autocast
from hpc_ops.sparse.structured import layout
from hpc_ops.sparse.structured.epilogue import Ending, over_rows, rounded


class Call(NamedTuple):
    input: Tensor
    values: Tensor
    metadata: Tensor
    bias: Tensor | None
    residual: Tensor | None
    # Each takes the place of its scalar.
    alphas: Tensor | None
    betas: Tensor | None
    rows: int
    columns: int
    alpha: float
    beta: float
    activation: str | None
    threshold: float
    upper_bound: float | None
    gelu_scale: float
    out_dtype: torch.dtype
    algorithm: str | None

    @property
    def ending(self) -> Ending:
        return Ending(self.activation, self.threshold, self.upper_bound, self.gelu_scale)

    @property
    def has_many_weights(self) -> bool:
        return self.values.dim() == 6

    @property
    def has_residual(self) -> bool:
        """As in BLAS, a `beta` of 0 leaves it unread."""
        return self.residual is not None and (self.betas is not None or self.beta != 0)

    @property
    def sum_scale(self) -> Tensor | float:
        return self.alpha if self.alphas is None else over_rows(self.alphas)

    @property
    def residual_scale(self) -> Tensor | float:
        return self.beta if self.betas is None else over_rows(self.betas)

    def finished(self, sums: Tensor) -> Tensor:
        total = sums * self.sum_scale
        if self.bias is not None:
            total = total + over_rows(self.bias)
        if self.residual is not None and self.has_residual:
            total = total + self.residual.to(total.dtype) * self.residual_scale
        return rounded(self.ending.apply(total), self.out_dtype)

    def reference(self) -> Tensor:
        x, weight = self.input, layout.expand(self.values, self.metadata, self.rows, self.columns)
        wide = torch.promote_types(x.dtype, torch.float32)
        exact = wide if x.is_floating_point() else torch.float64
        with without_autocast(x):
            return self.finished((x.to(exact) @ weight.to(exact).mT).to(wide))
