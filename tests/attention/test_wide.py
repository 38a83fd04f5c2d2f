"""Attention in fp32: its plans, and the ends of its range."""

from functools import partial

import pytest
import torch

import hpc_ops
from hpc_ops.attention.inputs import Inputs
from hpc_ops.attention.ops import attention, attention_backward
from hpc_ops.attention.planning import backward_planner, forward_planner
from hpc_ops.attention.problem import FAR, Band, Problem, Size
from hpc_ops.attention.reference import attend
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

    assert chosen(12) in ("mma", "stored") and chosen(1000) == "wgmma"


@pytest.mark.parametrize("planner", [forward_planner, backward_planner], ids=lambda each: each.op)
def test_scores_are_stored_only_while_memory_stays_linear(planner):
    def algorithms(*sides):
        problem = Problem(Size(*sides), torch.float32, Band(FAR, FAR, False), None, None, False)
        return [plan.algorithm for plan in planner.propose(H100, problem)]

    assert algorithms(1, 4, 1, 100, 8000, 128, 128)[0] == "stored"
    assert algorithms(8, 24, 3, 30000, 1, 256, 256)[0] == "stored"
    assert "stored" not in algorithms(1, 4, 1, 1000, 80000, 128, 128)


def _results(function, heads, upstream, **options):
    out = function(*heads, **options)
    return [out, *torch.autograd.grad(out, heads, upstream.to(out.dtype))]


@pytest.mark.gpu
@pytest.mark.parametrize(("depth", "power"), [(64, 80), (128, -80), (256, 0)])
def test_both_algorithms_are_accurate_at_any_magnitude(device, algorithm, depth, power):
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
@pytest.mark.parametrize("depth", [64, 160])
def test_backward_mends_the_rounding_of_forwards_logarithms(device, algorithm, depth):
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


def _assert_as_accurate_as_unfused(tensors, upstream, algorithm):
    """Grouped heads make torch store the scores, which is more accurate than its fused kernel."""
    ours = partial(hpc_ops.scaled_dot_product_attention, algorithm=algorithm)
    assert_accurate(
        _results(ours, tensors, upstream, enable_gqa=True),
        _results(formula.sdpa, tensors, upstream, enable_gqa=True),
        _results(formula.sdpa, [upcast(tensor) for tensor in tensors], upstream, enable_gqa=True),
    )


@pytest.mark.gpu
@pytest.mark.parametrize("depth", [64, 128, 256])
def test_what_the_keys_have_in_common_stays_out_of_the_gradient_of_q(device, algorithm, depth):
    make = Make(device, torch.float32)
    shapes = (2, 133), (1, 5000), (1, 5000)
    heads = [make.tensor(make(1, *shape, depth).detach().abs()) for shape in shapes]
    _assert_as_accurate_as_unfused(heads, make(1, 2, 133, depth), algorithm)


@pytest.mark.gpu
def test_a_bias_that_many_rows_share_gets_an_accurate_gradient(device, algorithm):
    make = Make(device, torch.float32)
    tensors = [make(2, 4, 4000, 32), make(2, 2, 100, 32), make(2, 2, 100, 32), make(1, 1, 1, 100)]
    _assert_as_accurate_as_unfused(tensors, make(2, 4, 4000, 32), algorithm)


@pytest.mark.gpu
@pytest.mark.parametrize("p", [0.2, 0.7])
def test_stored_scores_lose_the_weights_that_the_reference_drops(device, p):
    make = Make(device, torch.float32)
    *heads, upstream = (make(1, *shape, 64) for shape in ((4, 70), (1, 3000), (1, 3000), (4, 70)))

    def through(function):
        return lambda *heads: function(Inputs(*heads, dropout_p=p, seed=5, offset=8))[0]

    with hpc_ops.explain() as plans:
        ours = _results(through(lambda inputs: attention(*inputs)), heads, upstream)
    assert [plan.algorithm for plan in plans] == ["stored", "stored"]
    assert_accurate(
        ours,
        _results(through(attend), heads, upstream),
        _results(through(attend), [upcast(tensor) for tensor in heads], upstream),
    )
