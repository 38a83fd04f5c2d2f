"""Activations. When compiled they are torch's own, unless `strict` is on."""

import torch
from torch import Tensor

from hpc_ops.elementwise import gelu, relu, sigmoid, silu
from hpc_ops.runtime import config

__all__ = ["GELU", "ReLU", "SiLU", "Sigmoid"]


def _compiler_may_fuse() -> bool:
    """Fused into a neighbour an activation is free, and as an op of ours it would cost a pass."""
    return torch.compiler.is_compiling() and not config.current.strict


class ReLU(torch.nn.ReLU):
    """`torch.nn.ReLU`."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) if _compiler_may_fuse() else relu(input, self.inplace)


class GELU(torch.nn.GELU):
    """`torch.nn.GELU`."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) if _compiler_may_fuse() else gelu(input, self.approximate)


class SiLU(torch.nn.SiLU):
    """`torch.nn.SiLU`."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) if _compiler_may_fuse() else silu(input, self.inplace)


class Sigmoid(torch.nn.Sigmoid):
    """`torch.nn.Sigmoid`."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) if _compiler_may_fuse() else sigmoid(input)
