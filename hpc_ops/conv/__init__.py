"""Convolutions in one and two dimensions."""

from hpc_ops.conv.functions import conv1d, conv2d

__all__ = ["conv1d", "conv2d"]
