"""Wall time through each way of calling an op, beside stock torch called the same way."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import hpc_ops
from benchmarks import gemm, reduction
from benchmarks.runner.case import PASSES, Case, Function


def _call_module(module: torch.nn.Module) -> Function:
    names = [name for name, _ in module.named_parameters()]
    slots: dict[str, Any] = module._parameters

    def call(x: Tensor, *parameters: Tensor) -> Tensor:
        # torch.func.functional_call would cost the host more than the module does.
        slots.update(zip(names, parameters, strict=True))
        return module(x)

    return call


def through_each(case: Case, module: str, *args: Any) -> Iterator[Case]:
    """`case` through every interface; `module` and `args` build its module in both libraries."""
    base = replace(case, clock="wall", peers={})
    ours, stock = (
        _call_module(getattr(nn, module)(*args, device="meta")) for nn in (hpc_ops.nn, torch.nn)
    )
    yield replace(base, name=f"{case.name} function")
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
