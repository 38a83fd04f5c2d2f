"""LayerNorm and RMSNorm, which can also add a residual first."""

from typing import overload

import torch
from torch import Tensor

from hpc_ops.reduction import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from hpc_ops.runtime.errors import check_shape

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
        if _can_fuse(input, shape, weight):
            return add_layer_norm(input, residual, weight, self.bias, self.eps)
        check_shape("nn.LayerNorm", "residual", residual, input.shape)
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
        shape, weight = self.normalized_shape, self.weight
        if residual is None:
            return rms_norm(x, shape, weight, self.eps)
        if _can_fuse(x, shape, weight):
            return add_rms_norm(x, residual, weight, self.eps)
        check_shape("nn.RMSNorm", "residual", residual, x.shape)
        total = x + residual
        return rms_norm(total, shape, weight, self.eps), total


def _can_fuse(x: Tensor, normalized_shape: tuple[int, ...], weight: Tensor | None) -> bool:
    """The fused ops take no shape: they normalize over the weight's, or else the last dimension."""
    return weight is not None or x.shape[-1:] == normalized_shape
