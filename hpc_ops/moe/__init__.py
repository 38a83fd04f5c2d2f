"""Mixtures of experts."""

from hpc_ops.moe.route import moe_route

__all__ = ["moe_route"]
