"""The kernels for stems, patch embeddings and narrow groups."""

import random

import pytest
import torch

from hpc_ops.conv import planning
from hpc_ops.conv.geometry import checked_geometry
from hpc_ops.conv.problem import FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT, Problem
from hpc_ops.conv.routes import narrow
from hpc_ops.runtime import cards
from tests.contract.planning import CARDS
from tests.conv.passes import _results, _stock, judge, random_call

PASSES = FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT


def _geometry(draw, channels, filters, groups, kernel, stride, dilation):
    padding = [draw.choice((0, 1, size // 2, 5)) for size in kernel * 2]
    least = (max(1, (kernel[i] - 1) * dilation[i] + 1 - sum(padding[i::2])) for i in range(2))
    sides = (n + draw.randint(0, draw.choice((6, 40))) for n in least)
    shapes = (draw.choice((1, 2, 5)), channels, *sides), (filters, channels // groups, *kernel)
    return checked_geometry("conv2d", *shapes, stride, padding, dilation, groups)


def _pair(draw, *values):
    return [draw.choice(values) for _ in range(2)]


def stem(draw):
    window = _pair(draw, 1, 2, 3, 7, 11), _pair(draw, 1, 2, 2, 3, 4), _pair(draw, 1, 1, 1, 1, 2)
    return _geometry(draw, draw.randint(1, 4), draw.choice((1, 6, 16, 40, 64, 100)), 1, *window)


def groups(draw):
    channels, width = draw.choice((32, 48, 80, 128)), draw.choice((2, 4, 8, 16))
    window = [3, 3], _pair(draw, 1, 2), _pair(draw, 1, 1, 2)
    return _geometry(draw, channels, channels, channels // width, *window)


def patches(draw):
    channels, kernel = draw.choice((1, 3, 5)), _pair(draw, 2, 4, 14, 16)
    sides = (size * draw.randint(1, 4) + (draw.random() < 0.15) for size in kernel)
    shapes = (draw.randint(1, 3), channels, *sides), (draw.choice((10, 48)), channels, *kernel)
    return checked_geometry("conv2d", *shapes, kernel, (0,) * 4, (1, 1), 1)


def narrow_plans(card, kind, g, call):
    problem = Problem(*planning.problem_of(kind, g, call))
    return [offer.plan for offer in narrow.offers(card, problem)]


@pytest.mark.parametrize("layer", [stem, groups, patches])
def test_plans_have_names_of_their_own_and_fit_each_card(layer):
    draw = random.Random(0)
    for g in [layer(draw) for _ in range(4)]:
        for kind in (FORWARD, WEIGHT_GRADIENT):
            call = random_call(draw, kind, g, torch.bfloat16, "cpu")
            for card in CARDS:
                plans = narrow_plans(card, kind, g, call)
                assert len({plan.name for plan in plans}) == len(plans) > 0
                assert all(plan.shared_bytes <= card.shared_bytes for plan in plans)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("layer", [stem, groups, patches])
def test_every_plan_of_each_pass(layer, dtype, device):
    draw = random.Random(str(dtype))
    # With so few multiprocessors, each block has several tiles.
    small = cards.card(0).portable()._replace(multiprocessors=2)
    for g in [layer(draw) for _ in range(5)]:
        for kind in PASSES:
            call = random_call(draw, kind, g, dtype, device)
            check = judge(kind, g, call)
            for plan in narrow_plans(draw.choice((cards.card(0), small)), kind, g, call):
                check(plan)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize(("channels", "count", "kernel"), [(3, 1, 7), (32, 8, 3)])
def test_infinity_reaches_only_the_sums_that_it_is_part_of(kind, channels, count, kernel, device):
    shapes = (2, channels, 21, 19), (32, channels // count, kernel, kernel)
    g = checked_geometry("conv2d", *shapes, (2, 2), (0,) * 4, (1, 1), count)
    call = random_call(random.Random(0), kind, g, torch.bfloat16, device)
    call = call._replace(activation=None, kept=None)
    (call.y if call.x is None else call.x)[1, 2, -1, -2] = torch.inf
    on_host = type(call)(*(each if each is None else each.cpu().double() for each in call))
    expected = next(each for each in _stock(kind, g, on_host) if each is not None)
    result = next(each for each in _results(kind, call) if each is not None)
    assert 0 < expected.isinf().sum() < expected.numel()
    plans = narrow_plans(cards.card(0), kind, g, call)
    assert plans
    for plan in plans:
        plan.config.run(0, call)
        torch.testing.assert_close(result.cpu().double(), expected, rtol=2**-7, atol=2**-5)
