"""Tiny real calls, which show how each runs on a device and whether its result is right."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hpc_ops.cli.doctor.checks import Finding, Status
from hpc_ops.gemm import linear
from hpc_ops.profiling.accuracy import assert_accurate, upcast
from hpc_ops.reduction import layer_norm, rms_norm
from hpc_ops.runtime import config, plans
from hpc_ops.runtime.errors import KernelsNotBuiltError
from hpc_ops.runtime.library import INSTALL_ADVICE

_SIZE = 256
_MATRIX = (_SIZE, _SIZE)


class Trial(NamedTuple):
    ours: Callable[..., Tensor]
    stock: Callable[..., Tensor]
    dtype: torch.dtype
    # From a random matrix, the arguments of both functions.
    arguments: Callable[[Tensor], tuple[object, ...]]


TRIALS = (
    Trial(linear, F.linear, torch.bfloat16, lambda x: (x, x.flip(0), x[0])),
    Trial(linear, F.linear, torch.float32, lambda x: (x, x.flip(0), x[0])),
    Trial(layer_norm, F.layer_norm, torch.bfloat16, lambda x: (x, (_SIZE,), x[0], x[1])),
    Trial(rms_norm, F.rms_norm, torch.float32, lambda x: (x, (_SIZE,), x[0], 1e-6)),
)


def try_out(device: str) -> Iterator[Finding]:
    for trial in TRIALS:
        label = f"{trial.ours.__name__} in {str(trial.dtype).removeprefix('torch.')}"
        try:
            route = _run(trial, device)
        # A doctor reports whatever goes wrong, and carries on.
        except Exception as error:
            message = str(error).strip().partition("\n")[0].removesuffix(INSTALL_ADVICE)
            yield Finding(Status.PROBLEM, device, f"{label} failed: {message}", _fix_for(error))
        else:
            yield Finding(Status.OK, device, f"{label} is right, on {route}")


def _run(trial: Trial, device: str) -> str:
    values = torch.randn(_MATRIX, generator=torch.Generator().manual_seed(0))
    arguments = trial.arguments(values.to(device, trial.dtype))
    with config.settings(strict=False), plans.explain() as calls:
        result = trial.ours(*arguments)
    assert_accurate(result, trial.stock(*arguments), trial.stock(*map(upcast, arguments)))
    plan = calls[0]
    if plan.vendor:
        return f"stock PyTorch ({plan.reason})"
    return f"hpc_ops's kernel `{plan.algorithm}`"


def _fix_for(error: Exception) -> str:
    if isinstance(error, KernelsNotBuiltError):
        return INSTALL_ADVICE
    if "out of memory" in str(error) or "busy" in str(error):
        return "Free the card: `nvidia-smi` lists the processes that hold it."
    if "PTX" in str(error):
        return "Update the driver, or build with this card's capability in TORCH_CUDA_ARCH_LIST."
    return (
        f"The kernels may be older than the Python sources. {INSTALL_ADVICE} "
        "If that does not help, report this output as a bug."
    )
