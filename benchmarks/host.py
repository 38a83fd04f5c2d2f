"""What an eager forward call costs the host, on tensors too small to keep the device busy."""

import torch
import torch.nn.functional as F

import hpc_ops
from benchmarks.runner.case import Case, randn

_WIDTH = 256

CASES = [
    Case(
        f"{op} host {'with' if grad else 'without'} grad",
        randn("bf16", (64, _WIDTH), weight, grad=grad),
        ours,
        stock,
        target=1 / most_cost,
        clock="host",
    )
    for op, weight, ours, stock in (
        (
            "rms_norm",
            (_WIDTH,),
            lambda x, weight: hpc_ops.rms_norm(x, (_WIDTH,), weight, 1e-5),
            lambda x, weight: torch.rms_norm(x, (_WIDTH,), weight, 1e-5),
        ),
        ("linear", (_WIDTH, _WIDTH), hpc_ops.linear, F.linear),
    )
    for grad, most_cost in ((False, 1.7), (True, 2))
]
