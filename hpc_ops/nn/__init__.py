"""Subclasses of torch's modules, with the same arguments and state dicts."""

from hpc_ops.nn.activation import *  # noqa: F403
from hpc_ops.nn.attention import *  # noqa: F403
from hpc_ops.nn.channel_norm import *  # noqa: F403
from hpc_ops.nn.conv import *  # noqa: F403
from hpc_ops.nn.dropout import *  # noqa: F403
from hpc_ops.nn.linear import *  # noqa: F403
from hpc_ops.nn.normalization import *  # noqa: F403
from hpc_ops.nn.softmax import *  # noqa: F403
