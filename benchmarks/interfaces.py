"""Wall time through each way of calling an op, beside stock torch called the same way."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import hpc_ops
from benchmarks import (
    attention,
    channel_norm,
    decode,
    elementwise,
    gemm,
    probability,
    reduction,
    rotary,
    selection,
)
from benchmarks.runner.case import PASSES, Case, Function


def _call_module(module: torch.nn.Module) -> Function:
    names = [name for name, _ in module.named_parameters()]
    slots: dict[str, Any] = module._parameters

    def call(x: Tensor, *parameters: Tensor) -> Tensor:
        # torch.func.functional_call would cost the host more than the module does.
        slots.update(zip(names, parameters, strict=True))
        return module(x)

    return call


def through_each(case: Case, module: str | None = None, *args: Any) -> Iterator[Case]:
    """`case` through every interface; `module` and `args` build its module in both libraries."""
    base = replace(case, clock="wall", peers={})
    yield replace(base, name=f"{case.name} function")
    if module:
        with torch.device("meta"):
            ours, stock = (
                _call_module(getattr(nn, module)(*args)) for nn in (hpc_ops.nn, torch.nn)
            )
        yield replace(base, name=f"{case.name} module", ours=ours, stock=stock)
    yield replace(base, name=f"{case.name} compile", interface="compile")
    yield replace(base, name=f"{case.name} graph", interface="graph")


CASES = [
    case
    for backward in PASSES
    for case in (
        *through_each(gemm.linear(4096, 3072, 768, backward=backward), "Linear", 768, 3072, False),
        *(
            case
            for op, module in (("rms_norm", "RMSNorm"), ("layer_norm", "LayerNorm"))
            for case in through_each(
                reduction.norm(op, 8192, 2048, backward=backward), module, 2048, reduction.EPS
            )
        ),
    )
]

UNTUNED = [
    case
    for backward in PASSES
    for op in (
        (elementwise.mapped("gelu", (8192, 3072), backward=backward), "GELU"),
        (elementwise.dropout((8192, 3072), backward=backward), "Dropout", elementwise.DROPPED),
        (probability.softmax((8192, 4096), backward=backward), "Softmax", -1),
        (probability.cross_entropy((2048, 32000), backward=backward),),
        (
            channel_norm.norm((8, 256, 64, 64), "nhwc", groups=32, backward=backward),
            "GroupNorm",
            32,
            256,
        ),
        (selection.topk(8192, 512, 8, backward=backward),),
        (attention.sdpa((2, 16, 4, 1024, 128), causal=True, backward=backward),),
        (rotary.rope(2, 1024, (16, 4), 128, backward=backward),),
    )
    for case in through_each(*op)
]
UNTUNED += through_each(decode.decode([2000] * 4))
