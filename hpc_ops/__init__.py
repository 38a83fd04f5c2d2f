"""CUDA kernels for PyTorch, as drop-in functions and modules."""

# ruff: noqa: F401, F403
from hpc_ops import linalg, nn, profiling, quant, random, sparse
from hpc_ops._version import __version__
from hpc_ops.attention import *
from hpc_ops.channel_norm import *
from hpc_ops.conv import *
from hpc_ops.elementwise import *
from hpc_ops.gemm import *
from hpc_ops.loss import *
from hpc_ops.models import *
from hpc_ops.moe import *
from hpc_ops.probability import *
from hpc_ops.reduction import *
from hpc_ops.rotary import *
from hpc_ops.runtime.config import current_settings, settings
from hpc_ops.runtime.errors import KernelsNotBuiltError, SettingsError, StrictError, TuningFileError
from hpc_ops.runtime.plans import Plan, algorithms, candidates, explain, plan
from hpc_ops.selection import *
from hpc_ops.tuning import autotune
