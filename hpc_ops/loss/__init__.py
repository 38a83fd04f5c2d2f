"""Losses fused with the layer before them."""

from hpc_ops.loss.functions import linear_cross_entropy

__all__ = ["linear_cross_entropy"]
