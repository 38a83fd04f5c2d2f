"""Attention."""

from hpc_ops.attention.flash import flash_attention, flash_attention_varlen
from hpc_ops.attention.sdpa import scaled_dot_product_attention

__all__ = [
    "flash_attention",
    "flash_attention_varlen",
    "scaled_dot_product_attention",
]
