"""Every depthwise kernel, on random geometries of the kinds that each is made for."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

import hpc_ops
from hpc_ops.conv import planning
from hpc_ops.conv.geometry import checked_geometry
from hpc_ops.runtime import cards
from tests.contract import FLOATS
from tests.contract.planning import CARDS, assert_plans_fit
from tests.conv.layers import channels_last
from tests.conv.passes import KINDS, judge, plans_of, random_call

# A filter, its stride and dilation, and the filters for each channel.
WINDOWS = [
    *(((taps, taps), stride, 1, 1) for taps in (3, 5) for stride in (1, 2)),
    *((kernel, 1, 1, 1) for kernel in ((7, 7), (6, 8), (13, 13), (31, 18), (21, 1))),
    *(((1, taps), 1, 1, 1) for taps in (2, 4, 7, 31)),
    ((3, 4), 1, 3, 1),
    ((9, 2), 3, 2, 2),
]


@pytest.fixture(autouse=True)
def without_cudnn(monkeypatch):
    """Torch's own GPU kernels are the judge: cuDNN would compile one for each shape."""
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)


def _geometry(draw, kernel, stride, dilation, multiplier):
    spans = [(taps - 1) * dilation + 1 for taps in kernel]
    padding = draw.choice(
        ([span // 2 for span in spans] * 2, [draw.randint(0, span) for span in spans * 2])
    )
    sides = [max(draw.randint(2, 40), spans[i] - sum(padding[i::2])) for i in range(2)]
    if kernel[0] == 1:
        sides, padding[::2] = (1, sides[1] * draw.choice((1, 8, 11))), (0, 0)
    channels = draw.choice((3, 8, 8, 10, 24))
    shapes = (draw.choice((1, 3, 9)), channels, *sides), (channels * multiplier, 1, *kernel)
    return checked_geometry("conv2d", *shapes, [stride] * 2, padding, [dilation] * 2, channels)


def _passes(seed, dtype, device):
    draw = random.Random(seed)
    for window in WINDOWS:
        g = _geometry(draw, *window)
        for kind in KINDS:
            yield kind, g, random_call(draw, kind, g, dtype, device)


def _check_all(kind, g, call):
    """Returns the kernels that ran."""
    plans = [p for p in plans_of(cards.card(0), kind, g, call) if p.algorithm == "depthwise"]
    if plans:
        check = judge(kind, g, call, oracle="cuda")
        for plan in plans:
            check(plan)
    return {str(plan.config).split()[0] for plan in plans}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_plans_fit_each_card(dtype):
    passes = list(_passes(0, dtype, "cpu"))[::3]
    assert_plans_fit(planning.planner, [(None, *planning.problem_of(*each)) for each in passes])


@pytest.mark.parametrize("order", [torch.Tensor.contiguous, channels_last])
@pytest.mark.parametrize("taps", [3, 5, 7, 13, 31])
def test_either_format_is_read_in_place_on_every_card(taps, order):
    x = order(torch.empty(32, 64, 56, 56, dtype=torch.bfloat16, device="meta"))
    weight = x.new_empty(64, 1, taps, taps)
    g = checked_geometry("conv2d", x.shape, weight.shape, (1, 1), [taps // 2] * 4, (1, 1), 64)
    for card in CARDS:
        plans = plans_of(card, KINDS[0], g, planning.Call(x, weight, x))
        plan = next(plan for plan in plans if not plan.vendor)
        assert plan.algorithm == "depthwise" and plan.workspace_bytes == 0
        assert "general" not in plan.name


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_plan(dtype, device):
    kernels = set().union(*(_check_all(*each) for each in _passes(str(dtype), dtype, device)))
    assert kernels >= {"sliding", "general"} | ({"banded"} if dtype.itemsize == 2 else set())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_inf_and_nan_do_not_spread_through_the_zeros_of_a_tile(dtype, device):
    for kind, g, call in _passes(1, dtype, device):
        # Not the incoming gradient where it meets padding: torch's kernels differ on that product.
        source = call.y if call.x is None else call.x
        source[0, 0, -1, -1], source[-1, 1, 0, 0], source[0, 2, 0, -1] = (
            math.inf,
            math.nan,
            -math.inf,
        )
        _check_all(kind, g, call)


@pytest.mark.gpu
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("offset", [0, 1, 64])
def test_half_of_a_projection_is_read_where_it_lies(offset, last, device):
    both = torch.randint(-3, 4, (2, 130, 1001), device=device).bfloat16()
    x = (channels_last(both) if last else both)[:, offset : offset + 64].requires_grad_()
    weight = torch.randint(-3, 4, (64, 1, 4), device=device).bfloat16().requires_grad_()
    with hpc_ops.explain() as calls:
        out = hpc_ops.conv1d(x, weight, padding="causal", groups=64, algorithm="depthwise")
    assert [plan.workspace_bytes for plan in calls if plan.op == "conv2d"] == [0]
    exact = F.conv1d(F.pad(x.double(), (3, 0)), weight.double(), groups=64).bfloat16()
    ours, theirs = ((y, *torch.autograd.grad(y, (x, weight), x.detach())) for y in (out, exact))
    assert all(map(torch.equal, ours, theirs))
