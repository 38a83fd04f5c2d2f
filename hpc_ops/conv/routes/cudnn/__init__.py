"""`cudnn`: the vendor's library, through torch."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from hpc_ops.conv import reference
from hpc_ops.conv.formats import formats_of
from hpc_ops.conv.geometry import Geometry, Shape
from hpc_ops.conv.problem import Call, Offer, Problem
from hpc_ops.conv.routes.cudnn.costs import likely_time
from hpc_ops.runtime.activations import ACTIVATIONS
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.plans import Plan


class Stock(NamedTuple):
    # The stride, the padding, the dilation and the groups.
    window: tuple[tuple[int, int], Shape, tuple[int, int], int]

    @classmethod
    def of(cls, g: Geometry) -> "Stock":
        return cls(((g.stride_h, g.stride_w), g.padding, (g.dilation_h, g.dilation_w), g.groups))

    def run(self, device: int, call: Call) -> None:
        x, weight, y, bias, residual, kept, activation, x_grad, weight_grad = call
        # Torch reads only the shape and the format of a tensor that the pass lacks.
        x, weight = x_grad if x is None else x, weight_grad if weight is None else weight
        assert x is not None and weight is not None
        with torch._C._DisableAutocast(), torch._C._AutoDispatchBelowAutograd():
            if x_grad is None and weight_grad is None:
                total = reference.convolved(x, weight, bias, *self.window)
                if residual is not None:
                    total.add_(residual)
                if activation is not None:
                    ACTIVATIONS[activation].stock_into(total, out=y)
                _adopt(y if activation is None else kept, total)
                return
            outputs = x_grad, weight_grad, bias
            wanted = [output is not None for output in outputs]
            results = reference.gradients(y, x, weight, *self.window, wanted)
            for output, result in zip(outputs, results, strict=True):
                _adopt(output, result)

    def __str__(self) -> str:
        return "torch"


def _adopt(output: Tensor | None, result: Tensor | None) -> None:
    """Torch cannot convolve into a given tensor, so the output takes over the result's memory."""
    if output is None or result is None:
        return
    strides = output.stride()
    if result.stride() == strides:
        output.set_(result)  # type: ignore[call-overload]
    elif formats_of(result) & formats_of(output):  # Only strides that mean nothing differ.
        output.set_(result.as_strided(output.shape, strides))  # type: ignore[call-overload]
    else:
        output.copy_(result)


def as_last_resort(problem: Problem, reason: str) -> Offer:
    return Offer(math.inf, Plan("cudnn", reason, Stock.of(problem.geometry), vendor=True))


def offers(card: Card, problem: Problem) -> list[Offer]:
    time = likely_time(card, problem)
    plan = Plan("cudnn", f"modelled at {time:.1f} us", Stock.of(problem.geometry), vendor=True)
    return [Offer(time, plan)]
