"""Convolution layers."""

from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.common_types import _size_1_t, _size_2_t
from torch.types import Device

from hpc_ops.conv import conv1d, conv2d
from hpc_ops.runtime.activations import activation_named
from hpc_ops.runtime.errors import bad_argument

__all__ = ["Conv1d", "Conv2d", "DepthwiseSeparableConv2d"]

PaddingMode = Literal["zeros", "reflect", "replicate", "circular"]


def _convolved(
    convolve: Callable[..., Tensor], layer: Any, x: Tensor, residual: Tensor | None
) -> Tensor:
    padding = layer.padding
    if layer.padding_mode != "zeros":
        x, padding = F.pad(x, layer._reversed_padding_repeated_twice, layer.padding_mode), 0
    args = x, layer.weight, layer.bias, layer.stride, padding, layer.dilation, layer.groups
    if layer.activation is None and residual is None:  # routing is quicker without keywords
        return convolve(*args)
    return convolve(*args, activation=layer.activation, residual=residual)


def _fused_repr(activation: str | None) -> str:
    return f", activation={activation!r}" if activation else ""


class Conv1d(torch.nn.Conv1d):
    """`torch.nn.Conv1d`, computing `activation(convolution + bias + residual)` in one kernel."""

    # `convert` changes a module's class without running __init__.
    activation: str | None = None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: _size_1_t,
        stride: _size_1_t = 1,
        padding: str | _size_1_t = 0,
        dilation: _size_1_t = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: PaddingMode = "zeros",
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = None,
    ) -> None:
        activation_named("nn.Conv1d", activation)
        window = kernel_size, stride, padding, dilation, groups
        super().__init__(in_channels, out_channels, *window, bias, padding_mode, device, dtype)
        self.activation = activation

    def forward(self, input: Tensor, *, residual: Tensor | None = None) -> Tensor:
        return _convolved(conv1d, self, input, residual)

    def extra_repr(self) -> str:
        return super().extra_repr() + _fused_repr(self.activation)


class Conv2d(torch.nn.Conv2d):
    """`torch.nn.Conv2d`, computing `activation(convolution + bias + residual)` in one kernel."""

    activation: str | None = None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: _size_2_t,
        stride: _size_2_t = 1,
        padding: str | _size_2_t = 0,
        dilation: _size_2_t = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: PaddingMode = "zeros",
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = None,
    ) -> None:
        activation_named("nn.Conv2d", activation)
        window = kernel_size, stride, padding, dilation, groups
        super().__init__(in_channels, out_channels, *window, bias, padding_mode, device, dtype)
        self.activation = activation

    def forward(self, input: Tensor, *, residual: Tensor | None = None) -> Tensor:
        return _convolved(conv2d, self, input, residual)

    def extra_repr(self) -> str:
        return super().extra_repr() + _fused_repr(self.activation)


class DepthwiseSeparableConv2d(torch.nn.Module):
    """A `depthwise` convolution, with `depth_multiplier` filters for each channel, then a 1x1.

    `depthwise_activation` comes between the two. The bias, the residual and `activation` belong to
    the second, `pointwise`; the first has a bias only if an activation follows it.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: _size_2_t,
        stride: _size_2_t = 1,
        padding: str | _size_2_t = 0,
        dilation: _size_2_t = 1,
        bias: bool = True,
        padding_mode: PaddingMode = "zeros",
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        depth_multiplier: int = 1,
        depthwise_activation: str | None = None,
        activation: str | None = None,
    ) -> None:
        super().__init__()
        for argument, count in (
            ("in_channels", in_channels),
            ("depth_multiplier", depth_multiplier),
        ):
            if count < 1:
                op = "nn.DepthwiseSeparableConv2d"
                raise bad_argument(op, argument, "be positive", count, ValueError)
        width = in_channels * depth_multiplier
        self.depthwise = Conv2d(
            in_channels,
            width,
            kernel_size,
            stride,
            padding,
            dilation,
            groups=in_channels,
            bias=bias and depthwise_activation is not None,
            padding_mode=padding_mode,
            device=device,
            dtype=dtype,
            activation=depthwise_activation,
        )
        self.pointwise = Conv2d(
            width, out_channels, 1, bias=bias, device=device, dtype=dtype, activation=activation
        )

    def forward(self, input: Tensor, *, residual: Tensor | None = None) -> Tensor:
        return self.pointwise(self.depthwise(input), residual=residual)
