"""Functions that read and write each element once."""

from hpc_ops.elementwise.activations import gelu, relu, sigmoid, silu
from hpc_ops.elementwise.arithmetic import add, axpby
from hpc_ops.elementwise.conversion import cast, fill_
from hpc_ops.elementwise.gating import geglu, swiglu
from hpc_ops.elementwise.masking import dropout
from hpc_ops.elementwise.transposition import transpose_copy

__all__ = [
    "add",
    "axpby",
    "cast",
    "dropout",
    "fill_",
    "geglu",
    "gelu",
    "relu",
    "sigmoid",
    "silu",
    "swiglu",
    "transpose_copy",
]
