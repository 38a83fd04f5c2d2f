"""The gate and up projections of a gated MLP."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import hpc_ops
from benchmarks.runner.case import DTYPES, PASSES, Args, Case
from hpc_ops.runtime.activations import ACTIVATIONS


def _stock(x: Tensor, gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return ACTIVATIONS[activation].stock(F.linear(x, gate)) * F.linear(x, up)


def gated(
    m: int, n: int, k: int, dtype: str = "bf16", activation: str = "silu", **options: Any
) -> Case:
    backward = options.get("backward", False)

    def inputs() -> Args:
        tensors = torch.randn(m, k), torch.randn(n, k) / k**0.5, torch.randn(n, k) / k**0.5
        return tuple(tensor.to(DTYPES[dtype]).requires_grad_(backward) for tensor in tensors)

    interface = f" {options['interface']}" if "interface" in options else ""
    return Case(
        f"gated_linear {activation} {PASSES[backward]} {dtype} M{m} N{n} K{k}{interface}",
        inputs,
        partial(hpc_ops.gated_linear, activation=activation),
        partial(_stock, activation=activation),
        flops=(12 if backward else 4) * m * n * k,
        **options,
    )


CASES = [
    gated(8192, 14336, 4096, target=1.1),
    gated(8192, 14336, 4096, backward=True),
    gated(1, 14336, 4096),
    gated(64, 14336, 4096),
]

UNTUNED = [
    gated(4, 4864, 896),
    gated(300, 11008, 4096, "fp16"),
    gated(16384, 2048, 768, backward=True),
    gated(2048, 9216, 2304, activation="gelu_tanh"),
    gated(4096, 2730, 1024),
    gated(16, 8192, 2048, clock="wall", interface="graph"),
]
