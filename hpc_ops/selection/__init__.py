"""Selecting the largest or smallest elements."""

from hpc_ops.selection.top_k import topk

__all__ = ["topk"]
