"""Tools that work on whole models."""

from hpc_ops.models.conversion import convert
from hpc_ops.models.report import ConversionReport

__all__ = ["ConversionReport", "convert"]
