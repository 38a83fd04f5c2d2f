"""Measures the plans of each op, and stores the winners for the planners."""

from hpc_ops.tuning.session import Report, Result, autotune

__all__ = ["Report", "Result", "autotune"]
