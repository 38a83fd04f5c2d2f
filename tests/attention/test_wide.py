"""Attention in fp32: its plans, and the ends of its range."""

import pytest
import torch

import hpc_ops
from hpc_ops.attention.inputs import Inputs
from hpc_ops.attention.ops import attention, attention_backward
from hpc_ops.attention.planning import ALGORITHMS, backward_planner, forward_planner
from hpc_ops.attention.problem import FAR, Band, Problem, Size
from hpc_ops.profiling.accuracy import assert_accurate, upcast
from tests.attention import formula
from tests.contract import Make
from tests.contract.planning import H100, assert_plans_fit


@pytest.mark.parametrize("planner", [forward_planner, backward_planner], ids=lambda each: each.op)
def test_every_depth_has_plans_on_every_card(planner):
    sizes = (Size(2, 4, 2, 300, 500, depth, 260 - depth) for depth in range(4, 257, 4))
    band = Band(FAR, FAR, False)
    problems = [(Problem(size, torch.float32, band, None, None, False),) for size in sizes]
    assert_plans_fit(planner, problems)


@pytest.mark.parametrize("planner", [forward_planner, backward_planner], ids=lambda each: each.op)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("depth", [64, 128, 256])
def test_only_nearly_empty_tiles_leave_the_hopper_kernels(planner, dtype, depth):
    def chosen(length):
        size = Size(32, 16, 8, length, length, depth, depth)
        problem = Problem(size, dtype, Band(FAR, FAR, False), None, torch.bool, True)
        return next(iter(planner.propose(H100, problem))).algorithm

    assert (chosen(12), chosen(1000)) == ("mma", "wgmma")


def _results(function, heads, upstream, **options):
    out = function(*heads, **options)
    return [out, *torch.autograd.grad(out, heads, upstream.to(out.dtype))]


@pytest.mark.gpu
@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(("depth", "power"), [(64, 80), (128, -80), (256, 0)])
def test_both_algorithms_are_accurate_at_any_magnitude(device, algorithm, depth, power):
    if algorithm == "wgmma" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    make = Make(device, torch.float32)
    *heads, upstream = (
        make.tensor(make(1, 2, 150, depth).detach() * 2.0**exponent)
        for exponent in (power, -power, power, -power)
    )
    assert_accurate(
        _results(hpc_ops.flash_attention, heads, upstream, algorithm=algorithm),
        _results(formula.flash, heads, upstream),
        _results(formula.flash, [upcast(tensor) for tensor in heads], upstream),
    )


@pytest.mark.gpu
@pytest.mark.parametrize("depth", [64, 128, 192, 256])
@pytest.mark.parametrize("masked", [False, True])
def test_large_scores_agree_between_the_passes_whichever_kernels_run(device, depth, masked):
    make = Make(device, torch.float32)
    *heads, upstream = (make(2, 4, length, depth) for length in (333, 917, 917, 333))
    options = {"scale": 3.0, "attn_mask": make.integers(0, 4, 333, 917) > 0 if masked else None}
    assert_accurate(
        _results(hpc_ops.scaled_dot_product_attention, heads, upstream, **options),
        _results(formula.sdpa, heads, upstream, **options),
        _results(formula.sdpa, [upcast(tensor) for tensor in heads], upstream, **options),
    )


@pytest.mark.gpu
@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("depth", [64, 160])
def test_backward_mends_the_rounding_of_forwards_logarithms(device, algorithm, depth):
    if algorithm == "wgmma" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    make = Make(device, torch.float32)
    *heads, upstream = (make(1, 2, 150, depth) for _ in range(4))
    inputs = Inputs(*(tensor.detach() for tensor in heads), algorithm=algorithm)
    out, lse, _ = attention(*inputs)
    saved = upstream.detach(), None, out, lse + 1e-3 * make(*lse.shape).detach(), None, False
    assert_accurate(
        attention_backward(*saved, *inputs)[:3],
        _results(formula.flash, heads, upstream)[1:],
        _results(formula.flash, [upcast(tensor) for tensor in heads], upstream)[1:],
    )
