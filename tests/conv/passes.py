"""Draws convolutions at random, and judges every plan of each of their passes."""

import torch

from hpc_ops.conv import planning, reference
from hpc_ops.conv.geometry import checked_geometry
from hpc_ops.conv.problem import FORWARD, GRADIENTS, INPUT_GRADIENT, WEIGHT_GRADIENT, Call, Problem
from hpc_ops.profiling.accuracy import assert_accurate
from tests.contract.memory import poisoned_allocations
from tests.contract.trial import noting
from tests.conv.layers import ACTIVATIONS, channels_last

KINDS = FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT, GRADIENTS


def random_geometry(draw):
    """Half are of the kinds that networks have, and so that specialists take."""
    is_common = draw.random() < 0.5
    groups = draw.choice((1, 1, 1, 2, 3, 16, 40))
    widths = (1, 3, 8, 20, 64, 136) if groups == 1 else (1, 1, 1, 2, 4, 8, 12)
    channels, filters = draw.choice(widths), draw.choice(widths)
    if is_common:
        kernel, stride, dilation = (
            [draw.choice((1, 3, 3, 5, 7))] * 2,
            [draw.choice((1, 2))] * 2,
            [1, 1],
        )
        padding, filters = [kernel[0] // 2] * 4, channels if groups > 1 else filters
    else:
        kernel, stride, dilation = ([draw.randint(1, most) for _ in range(2)] for most in (5, 4, 3))
        padding = [draw.choice((0, 0, 1, 2, 7)) for _ in range(4)]
    least = (max(1, (kernel[i] - 1) * dilation[i] + 1 - sum(padding[i::2])) for i in range(2))
    shape = draw.choice((1, 2, 5)), channels * groups, *(n + draw.randint(0, 24) for n in least)
    weight_shape = filters * groups, channels, *kernel
    return checked_geometry("conv2d", shape, weight_shape, stride, padding, dilation, groups)


def random_call(draw, kind, g, dtype, device):
    """Tensors are mostly in one format, and results are full of NaN."""
    is_last = draw.random() < 0.6

    def make(shape, scale=1.0):
        tensor = (torch.randn(shape, device=device) * scale).to(dtype)
        return (
            channels_last(tensor) if len(shape) > 1 and is_last != (draw.random() < 0.1) else tensor
        )

    def maybe(shape, scale=1.0):
        return make(shape, scale) if draw.random() < 0.5 else None

    x, weight = make(g.x_shape), make(g.weight_shape, (g.group_channels * g.taps) ** -0.5)
    if kind == FORWARD:
        y, activation = make(g.y_shape, torch.nan), draw.choice((None,) * 4 + tuple(ACTIVATIONS))
        kept = y.clone() if activation and draw.random() < 0.5 else None
        return Call(x, weight, y, maybe([g.filters]), maybe(g.y_shape), kept, activation)
    call = Call(None, None, make(g.y_shape))
    if kind != WEIGHT_GRADIENT:
        call = call._replace(weight=weight, x_grad=make(g.x_shape, torch.nan))
    if kind != INPUT_GRADIENT:
        results = {"bias": maybe([g.filters], torch.nan), "weight_grad": weight * torch.nan}
        call = call._replace(x=x, **results)
        if call.bias is not None:
            # Its few sums say nothing of stock's usual error, so they are made exact in fp32.
            call.y.mul_(64).round_().div_(64)
    return call


def _results(kind, call):
    return (call.y, call.kept) if kind == FORWARD else (call.x_grad, call.weight_grad, call.bias)


def _stock(kind, g, call):
    window = (g.stride_h, g.stride_w), g.padding, (g.dilation_h, g.dilation_w), g.groups
    x = call.x_grad if call.x is None else call.x
    weight = call.weight_grad if call.weight is None else call.weight
    if kind != FORWARD:
        wanted = [result is not None for result in _results(kind, call)]
        return reference.gradients(call.y, x, weight, *window, wanted)
    total = reference.convolved(x, weight, call.bias, *window)
    total = total if call.residual is None else total + call.residual
    activated = ACTIVATIONS[call.activation](total) if call.activation else total
    return activated, None if call.kept is None else total


def _changed(call, change):
    return Call(*(change(each) if isinstance(each, torch.Tensor) else each for each in call))


def _to_tf32(tensor):
    return (tensor.view(torch.int32) + 0x1000 & ~0x1FFF).view(torch.float32)


def plans_of(card, kind, g, call):
    return planning.propose(card, None, *planning.problem_of(kind, g, call))


def judge(kind, g, call, oracle="cpu"):
    """Returns a function that runs a plan, and asserts that its results are right."""
    rounded = _changed(call, lambda tensor: tensor.to(oracle))
    exact = _stock(kind, g, _changed(rounded, torch.Tensor.double))
    if Problem(*planning.problem_of(kind, g, call)).tf32:
        factors = {"x": rounded.x, "weight": rounded.weight, "y": rounded.y}
        rounded = rounded._replace(**{k: _to_tf32(t) for k, t in factors.items() if t is not None})
    stock = _stock(kind, g, rounded)

    def check(plan):
        for result in _results(kind, call):
            if result is not None:
                result.fill_(torch.nan)
        with noting(f"{kind} by {plan.name} in {call.y.dtype} for {g}"):
            with poisoned_allocations():
                plan.config.run(call.y.get_device(), call)
            assert_accurate(
                [r if r is None else r.to(oracle) for r in _results(kind, call)], stock, exact
            )

    return check
