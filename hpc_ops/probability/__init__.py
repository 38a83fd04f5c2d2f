"""Softmax, its logarithm, and the cross-entropy loss."""

from hpc_ops.probability.functions import cross_entropy, log_softmax, softmax

__all__ = ["cross_entropy", "log_softmax", "softmax"]
