"""BatchNorm and GroupNorm."""

from hpc_ops.channel_norm.functions import batch_norm, group_norm

__all__ = ["batch_norm", "group_norm"]
