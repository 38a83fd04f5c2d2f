"""What follows the sums of a sparse product, in stock torch."""

from typing import NamedTuple

import torch
from torch import Tensor

from hpc_ops.runtime.activations import ACTIVATIONS
from hpc_ops.runtime.errors import bad_argument, check_choice

NAME = "sparse.linear"


class Ending(NamedTuple):
    """An activation with its options."""

    activation: str | None = None
    threshold: float = 0.0
    upper_bound: float | None = None
    gelu_scale: float = 1.0

    @property
    def is_plain(self) -> bool:
        """Whether it is an activation of the dense products too."""
        return self.threshold == 0 and self.upper_bound is None and self.gelu_scale == 1

    def check(self) -> None:
        check_choice(NAME, "activation", self.activation, tuple(ACTIVATIONS))
        got = repr(self.activation)
        if self.activation != "relu" and (self.threshold != 0 or self.upper_bound is not None):
            expected = "be 'relu', to go with `threshold` or `upper_bound`"
            raise bad_argument(NAME, "activation", expected, got, ValueError)
        if self.activation not in ("gelu", "gelu_tanh") and self.gelu_scale != 1:
            expected = "be 'gelu' or 'gelu_tanh', to go with `gelu_scale`"
            raise bad_argument(NAME, "activation", expected, got, ValueError)

    def apply(self, total: Tensor) -> Tensor:
        if self.is_plain:
            return ACTIVATIONS[self.activation].stock(total)
        if self.activation != "relu":
            return self.gelu_scale * ACTIVATIONS[self.activation].stock(total)
        bounded = total if self.upper_bound is None else total.clamp_max(self.upper_bound)
        return bounded.masked_fill(total <= self.threshold, 0)

    def gradient(self, grad: Tensor, total: Tensor) -> Tensor:
        """That of the input, where the options are not plain."""
        if self.activation != "relu":
            return ACTIVATIONS[self.activation].stock_gradient(grad * self.gelu_scale, total)
        is_flat = total <= self.threshold
        if self.upper_bound is not None:
            is_flat = is_flat | (total > self.upper_bound)
        return grad.masked_fill(is_flat, 0)


def over_rows(term: Tensor) -> Tensor:
    """A vector for the channels, or one for each matrix, so that it broadcasts to the output."""
    return term if term.dim() == 1 else term.unsqueeze(1)


def rounded(total: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.int8:
        total = total.nan_to_num().round().clamp(-128, 127)
    return total.to(dtype)
