"""Random numbers from Philox, following torch's generators."""

from hpc_ops.random.counts import poisson
from hpc_ops.random.distributions import bits_, log_normal_, normal_, uniform_

__all__ = ["bits_", "log_normal_", "normal_", "poisson", "uniform_"]
