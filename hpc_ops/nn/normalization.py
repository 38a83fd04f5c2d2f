"""LayerNorm and RMSNorm, which can also add a residual first."""

from typing import overload

import torch
from torch import Tensor

from hpc_ops.reduction import add_layer_norm, add_rms_norm, layer_norm, rms_norm

__all__ = ["LayerNorm", "RMSNorm"]


class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm`. Given `residual=`, it returns `(norm(sum), sum)` of the two inputs."""

    @overload
    def forward(self, input: Tensor, *, residual: None = None) -> Tensor: ...
    @overload
    def forward(self, input: Tensor, *, residual: Tensor) -> tuple[Tensor, Tensor]: ...
    def forward(
        self, input: Tensor, *, residual: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        shape, weight = self.normalized_shape, self.weight
        if residual is None:
            return layer_norm(input, shape, weight, self.bias, self.eps)
        if _can_fuse(input, shape):
            return add_layer_norm(input, residual, weight, self.bias, self.eps)
        total = input + residual
        return layer_norm(total, shape, weight, self.bias, self.eps), total


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm`. Given `residual=`, it returns `(norm(sum), sum)` of the two inputs."""

    @overload
    def forward(self, x: Tensor, *, residual: None = None) -> Tensor: ...
    @overload
    def forward(self, x: Tensor, *, residual: Tensor) -> tuple[Tensor, Tensor]: ...
    def forward(
        self, x: Tensor, *, residual: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        shape = self.normalized_shape
        if residual is None:
            return rms_norm(x, shape, self.weight, self.eps)
        if _can_fuse(x, shape):
            return add_rms_norm(x, residual, self.weight, self.eps)
        total = x + residual
        return rms_norm(total, shape, self.weight, self.eps), total


def _can_fuse(x: Tensor, normalized_shape: tuple[int, ...]) -> bool:
    """The fused ops take no shape: they normalize the last dimension, whatever its size."""
    return x.shape[-1:] == normalized_shape
