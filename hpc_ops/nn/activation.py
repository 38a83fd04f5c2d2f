"""Activations."""

import torch
from torch import Tensor

from hpc_ops.elementwise import gelu, relu, sigmoid, silu

__all__ = ["GELU", "ReLU", "SiLU", "Sigmoid"]


class ReLU(torch.nn.ReLU):
    """`torch.nn.ReLU`."""

    def forward(self, input: Tensor) -> Tensor:
        return relu(input, self.inplace)


class GELU(torch.nn.GELU):
    """`torch.nn.GELU`."""

    def forward(self, input: Tensor) -> Tensor:
        return gelu(input, self.approximate)


class SiLU(torch.nn.SiLU):
    """`torch.nn.SiLU`."""

    def forward(self, input: Tensor) -> Tensor:
        return silu(input, self.inplace)


class Sigmoid(torch.nn.Sigmoid):
    """`torch.nn.Sigmoid`."""

    def forward(self, input: Tensor) -> Tensor:
        return sigmoid(input)
