"""Every route's plans, on random geometries."""

import random

import pytest
import torch

import hpc_ops
from hpc_ops.conv import planning
from hpc_ops.conv.formats import NHWC, dense_strides
from hpc_ops.conv.geometry import checked_geometry
from hpc_ops.conv.problem import FORWARD, Problem
from hpc_ops.runtime import cards
from tests.contract import FLOATS, Make
from tests.contract.planning import CARDS, H100, assert_plans_fit
from tests.conv.layers import FORMULAS
from tests.conv.passes import KINDS, judge, plans_of, random_call, random_geometry
from tests.gemm.cases import whole


def _passes(seed, count, dtype, device):
    draw = random.Random(seed)
    for g in [random_geometry(draw) for _ in range(count)]:
        for kind in KINDS:
            yield kind, g, random_call(draw, kind, g, dtype, device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_each_pass_has_plans_of_our_own_that_fit_each_card(dtype):
    problems = [(None, *planning.problem_of(*each)) for each in _passes(0, 6, dtype, "cpu")]
    assert_plans_fit(planning.planner, problems)
    for card in CARDS:
        for problem in problems:
            assert any(not (p.vendor or p.on_request) for p in planning.propose(card, *problem))


def test_sizes_past_the_kernels_limit_are_left_to_cudnn():
    g = checked_geometry(
        "conv2d", (2**10, 1, 2**10, 2**10), (1, 1, 1, 1), (1, 1), (0,) * 4, (1, 1), 1
    )
    formats = NHWC, NHWC, NHWC, None, None, None, dense_strides(g.weight_shape, NHWC)
    problem = Problem(FORWARD, g, torch.bfloat16, False, False, *formats, False, False, False)
    (plan,) = planning.propose(H100, None, *problem)
    assert plan.vendor and "limit" in plan.reason


def test_no_plan_pads_a_large_depthwise_layer_many_times_over():
    g = checked_geometry("conv2d", (512, 64, 64, 64), (64, 1, 3, 3), (1, 1), (1,) * 4, (1, 1), 64)
    formats = NHWC, NHWC, NHWC, None, None, None, dense_strides(g.weight_shape, NHWC)
    problem = Problem(FORWARD, g, torch.bfloat16, False, False, *formats, False, False, False)
    plans = [plan for plan in planning.propose(H100, None, *problem) if not plan.on_request]
    assert max(plan.workspace_bytes for plan in plans) <= 12 * 2 * g.x_elements


def test_the_vendor_route_fills_the_outputs_that_it_is_given():
    for kind, g, call in _passes(1, 6, torch.float32, "cpu"):
        (plan,) = (plan for plan in plans_of(H100, kind, g, call) if plan.vendor)
        strides = [each.stride() for each in call if isinstance(each, torch.Tensor)]
        judge(kind, g, call)(plan)
        assert strides == [each.stride() for each in call if isinstance(each, torch.Tensor)]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "tf32"), [*((d, False) for d in FLOATS), (torch.float32, True)], ids=str
)
def test_the_first_and_last_plan_of_each_algorithm(dtype, tf32, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", tf32)
    for kind, g, call in _passes(f"{dtype} {tf32}", 10, dtype, device):
        check, plans = judge(kind, g, call), plans_of(cards.card(0), kind, g, call)
        ends = [{plan.algorithm: plan for plan in order}.values() for order in (plans, plans[::-1])]
        for plan in {plan.name: plan for end in ends for plan in end}.values():
            if not plan.vendor:
                check(plan)


@pytest.mark.gpu
@pytest.mark.parametrize("algorithm", hpc_ops.algorithms(hpc_ops.conv2d))
def test_backward_follows_the_algorithm_where_it_can(algorithm, device):
    make = Make(device, torch.bfloat16)
    leaves = [whole(make, *shape).requires_grad_() for shape in ((2, 4, 6, 7), (6, 2, 3, 2))]
    with hpc_ops.settings(strict=False), hpc_ops.explain() as calls:
        out = hpc_ops.conv2d(*leaves, groups=2, algorithm=algorithm)
        grads = torch.autograd.grad(out.sum(), leaves)
    stock = torch.autograd.grad(FORMULAS[2](*leaves, groups=2).sum(), leaves)
    assert all(map(torch.equal, grads, stock))
    used = {plan.algorithm for plan in calls if plan.op == "conv2d"}
    assert used - {"apart"} == {algorithm} or algorithm == "im2col"
