"""Reductions along rows: LayerNorm and RMSNorm."""

from hpc_ops.reduction.norm import add_layer_norm, add_rms_norm, layer_norm, rms_norm

__all__ = ["add_layer_norm", "add_rms_norm", "layer_norm", "rms_norm"]
