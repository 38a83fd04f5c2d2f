"""Rotary position embedding."""

from hpc_ops.rotary.function import rope

__all__ = ["rope"]
