"""Attention."""

from hpc_ops.attention.decoding.function import flash_decode
from hpc_ops.attention.flash import flash_attention, flash_attention_varlen
from hpc_ops.attention.sdpa import scaled_dot_product_attention

__all__ = [
    "flash_attention",
    "flash_attention_varlen",
    "flash_decode",
    "scaled_dot_product_attention",
]
