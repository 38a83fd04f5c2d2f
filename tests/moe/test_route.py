"""What moe_route promises on hard logits and bad arguments."""

from itertools import product
from math import e, inf, nan

import pytest
import torch
from expecttest import assert_expected_inline

import hpc_ops
from hpc_ops.moe.route import planner
from tests.contract.planning import assert_plans_fit
from tests.moe.formula import OPTIONS, route


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("experts", [8, 60, 1024])
def test_rows_without_a_best_expert_get_distinct_valid_ids(device, experts, options):
    logits = torch.tensor([nan, -inf, inf, 0.0], device=device)[:, None].repeat(1, experts)
    weights, ids = hpc_ops.moe_route(logits, 6, **options)
    assert ids.tolist() == [list(range(6))] * 4
    torch.testing.assert_close(weights, route(logits, 6, **options)[0], equal_nan=True)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_masked_experts_have_no_weight_and_no_gradient(device, options):
    logits = torch.tensor([-inf, 1.0, -inf, 2.0, -inf], device=device, requires_grad=True)
    weights, ids = hpc_ops.moe_route(logits, 3, **options)
    (grad,) = torch.autograd.grad(weights, logits, torch.tensor([1.0, 2.0, 3.0], device=device))
    assert ids.tolist() == [3, 1, 0]
    assert weights[2] == 0
    assert grad.isfinite().all()
    assert (grad != 0).tolist() == [False, True, False, True, False]


@pytest.mark.parametrize(
    ("score", "offset"), [("softmax", 3e4), ("softmax", -3e4), ("sigmoid", -500)]
)
def test_scores_beyond_fp32_keep_their_ratio(device, score, offset):
    logits = torch.tensor([0.0, -5.0, 1.0], device=device) + offset
    weights, ids = hpc_ops.moe_route(logits, 2, score=score)
    assert ids.tolist() == [2, 0]
    torch.testing.assert_close(weights.cpu(), torch.tensor([e, 1]) / (e + 1))


def test_saturated_scores_are_ordered_by_logit(device):
    logits = torch.tensor([30.0, 50.0, 40.0], device=device)
    weights, ids = hpc_ops.moe_route(logits, 2, score="sigmoid")
    assert (weights.tolist(), ids.tolist()) == ([0.5, 0.5], [1, 2])


def test_no_tokens(device):
    logits = torch.empty(2, 0, 16, device=device, requires_grad=True)
    weights, ids = hpc_ops.moe_route(logits, 4)
    assert weights.shape == ids.shape == (2, 0, 4)
    assert torch.autograd.grad(weights.sum(), logits)[0].shape == logits.shape


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_double_backward(device, options):
    logits = torch.randn(5, 40, device=device, requires_grad=True)

    def curvature(function):
        weights, _ = function(logits, 4, **options)
        (grad,) = torch.autograd.grad(weights.square().sum(), logits, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), logits)

    with hpc_ops.settings(strict=False):
        torch.testing.assert_close(curvature(hpc_ops.moe_route), curvature(route))


def test_messages(device):
    logits = torch.zeros(3, 8, device=device)

    def message(kind, *args, **kwargs):
        with hpc_ops.settings(strict=False), pytest.raises(kind) as caught:
            hpc_ops.moe_route(*args, **kwargs)
        return str(caught.value)

    messages = [
        message(RuntimeError, logits, 0),
        message(RuntimeError, logits, 9),
        message(TypeError, logits, 2.0),
        message(ValueError, logits, 2, score="tanh"),
        message(RuntimeError, logits[0, 0], 1),
        message(RuntimeError, logits.long(), 1),
    ]
    assert_expected_inline(
        "\n".join(messages),
        """\
hpc_ops.moe_route: expected `k` to be in the range [1, 8], got 0
hpc_ops.moe_route: expected `k` to be in the range [1, 8], got 9
hpc_ops.moe_route: expected `k` to be an int, got float
hpc_ops.moe_route: expected `score` to be one of 'softmax', 'sigmoid', got 'tanh'
hpc_ops.moe_route: expected `logits` to have shape [..., experts], got []
hpc_ops.moe_route: expected `logits` to have a floating-point dtype, got torch.int64""",
    )


def test_plans_fit_every_card():
    sizes = product((0, 1, 10**6), (1, 60, 1024, 5000), (1, 8, 1024, 5000))
    assert_plans_fit(planner, [(tokens, n, k, 2) for tokens, n, k in sizes if k <= n])
