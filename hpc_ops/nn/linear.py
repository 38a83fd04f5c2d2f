"""The linear layer."""

import torch
from torch import Tensor
from torch.types import Device

from hpc_ops.gemm import linear
from hpc_ops.runtime.activations import activation_named

__all__ = ["Linear"]


class Linear(torch.nn.Linear):
    """`torch.nn.Linear`, computing `activation(input @ weight.T + bias + residual)` in one kernel.

    `activation` is None, "relu", "gelu", "gelu_tanh", "silu" or "sigmoid".
    """

    # `convert` changes a module's class without running __init__.
    activation: str | None = None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = None,
    ) -> None:
        activation_named("nn.Linear", activation)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activation = activation

    def forward(self, input: Tensor, *, residual: Tensor | None = None) -> Tensor:
        if self.activation is None and residual is None:  # routing is quicker without keywords
            return linear(input, self.weight, self.bias)
        return linear(input, self.weight, self.bias, activation=self.activation, residual=residual)

    def extra_repr(self) -> str:
        fused = f", activation={self.activation!r}" if self.activation else ""
        return super().extra_repr() + fused
