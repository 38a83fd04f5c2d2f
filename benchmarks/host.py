"""What an eager forward call costs the host, on tensors too small to keep the device busy."""

from dataclasses import replace

import torch
import torch.nn.functional as F

import hpc_ops
from benchmarks import attention, decode, rotary
from benchmarks.runner.case import Case, randn

_WIDTH = 256

_LAYERS = [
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


def _on_host(name: str, case: Case, most_cost: float | None = None) -> Case:
    target = most_cost and 1 / most_cost
    return replace(case, name=name, peers={}, target=target, clock="host")


_HEADS = (2, 8, 8, 128, 64)
_ATTENTION = attention.sdpa(_HEADS, causal=True)
_WITH_GRAD = replace(_ATTENTION, inputs=attention.sdpa(_HEADS, backward=True).inputs)

CASES = [
    *_LAYERS,
    _on_host("attention host without grad", _ATTENTION, 1.5),
    _on_host("attention host with grad", _WITH_GRAD, 1.5),
    _on_host("flash_decode host", decode.decode([512]), 1.5),
    _on_host("rope host", rotary.rope(1, 1, (32, 8), 128)),
]

UNTUNED = [
    _on_host("attention host fwd+bwd", attention.sdpa(_HEADS, backward=True)),
    _on_host("attention host with a mask", attention.masked(_HEADS, 32)),
    _on_host("attention host with one query", decode.decode([512], drop_in=True)),
]
