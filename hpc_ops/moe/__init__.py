"""Mixtures of experts."""

from hpc_ops.moe.mlp import moe_mlp
from hpc_ops.moe.route import moe_route

__all__ = ["moe_mlp", "moe_route"]
