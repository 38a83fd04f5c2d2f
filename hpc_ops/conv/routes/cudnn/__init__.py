"""`cudnn`: the vendor's library, through torch."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from hpc_ops.conv import reference
from hpc_ops.conv.geometry import Geometry
from hpc_ops.conv.problem import Call, Offer, Problem
from hpc_ops.conv.routes.cudnn.costs import likely_time
from hpc_ops.runtime.activations import ACTIVATIONS
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.plans import Plan


class Stock(NamedTuple):
    geometry: Geometry

    def run(self, device: int, call: Call) -> None:
        g = self.geometry
        window = (g.stride_h, g.stride_w), g.padding, (g.dilation_h, g.dilation_w), g.groups
        x, weight, y, bias, residual, kept, activation, x_grad, weight_grad = call
        # Torch reads only the shape and the format of a tensor that the pass lacks.
        x, weight = x_grad if x is None else x, weight_grad if weight is None else weight
        assert x is not None and weight is not None
        with torch.no_grad(), torch._C._DisableAutocast():
            if x_grad is None and weight_grad is None:
                total = reference.convolved(x, weight, bias, *window)
                if residual is not None:
                    total.add_(residual)
                if activation is not None:
                    ACTIVATIONS[activation].stock_into(total, out=y)
                _adopt(y if activation is None else kept, total)
                return
            outputs = x_grad, weight_grad, bias
            wanted = [output is not None for output in outputs]
            results = reference.gradients(y, x, weight, *window, wanted)
            for output, result in zip(outputs, results, strict=True):
                _adopt(output, result)

    def __str__(self) -> str:
        return "torch"


def _adopt(output: Tensor | None, result: Tensor | None) -> None:
    """Torch cannot convolve into a given tensor, so the output takes over the result's memory."""
    if output is None or result is None:
        return
    last = not output.is_contiguous()
    if result.is_contiguous(memory_format=torch.channels_last if last else torch.contiguous_format):
        offset = result.storage_offset()
        output.set_(result.untyped_storage(), offset, output.shape, output.stride())
    else:
        output.copy_(result)


def as_last_resort(problem: Problem, reason: str) -> Offer:
    return Offer(math.inf, Plan("cudnn", reason, Stock(problem.geometry), vendor=True))


def offers(card: Card, problem: Problem) -> list[Offer]:
    time = likely_time(card, problem)
    plan = Plan("cudnn", f"modelled at {time:.1f} us", Stock(problem.geometry), vendor=True)
    return [Offer(time, plan)]
