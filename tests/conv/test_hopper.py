"""The Hopper kernels and Winograd's, in every tiling.

Operands are mostly small whole numbers, so that every sum is exact in any order.
"""

import math
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hpc_ops
from hpc_ops.conv import planning, reference
from hpc_ops.conv.geometry import checked_geometry
from hpc_ops.conv.problem import FORWARD, GRADIENTS, INPUT_GRADIENT, WEIGHT_GRADIENT, Call, Problem
from hpc_ops.conv.routes import hopper, winograd
from hpc_ops.conv.routes.hopper.walks import backward_reach, forward_reach
from hpc_ops.runtime import cards
from tests.contract.planning import H100

KINDS = FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT
TYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "tf32": torch.float32,
}
MARGIN, UNTOUCHED = 64, 0.25
EVERY_PLAN = 1000


def geometry(shape, filters, kernel, stride=(1, 1), pad=(1, 1, 1, 1), dilation=(1, 1), groups=1):
    weight_shape = filters, shape[1] // groups, *kernel
    return checked_geometry("conv2d", shape, weight_shape, stride, pad, dilation, groups)


SQUARE = geometry((3, 72, 19, 21), 136, (3, 3))
GEOMETRIES = {
    "square": SQUARE,
    "one_line_of_channels": geometry((9, 64, 30, 28), 64, (3, 3)),
    "strided": geometry((3, 136, 13, 10), 200, (3, 3), (2, 2)),
    "phases_without_taps": geometry((5, 48, 14, 15), 72, (1, 2), (2, 3), (0, 0, 0, 0)),
    "same_with_dilation": geometry((2, 20, 9, 13), 37, (2, 5), pad=(1, 4, 2, 4), dilation=(3, 2)),
    "stride_with_dilation": geometry((2, 32, 17, 17), 32, (5, 3), (3, 2), dilation=(2, 2)),
    "more_padding_than_span": geometry((2, 32, 6, 5), 32, (3, 3), pad=(4, 3, 4, 3)),
    "column": geometry((2, 32, 15, 9), 32, (7, 1), pad=(3, 0, 3, 0)),
    "groups": geometry((2, 144, 7, 7), 96, (3, 3), groups=2),
    "causal_line": geometry((3, 80, 1, 900), 72, (1, 3), pad=(0, 400, 0, 0), dilation=(1, 200)),
    "large_weight": geometry((2, 200, 5, 6), 136, (3, 3)),
    "pointwise": geometry((9, 24, 28, 28), 144, (1, 1), pad=(0, 0, 0, 0)),
}


@st.composite
def axes(draw):
    kernel, stride, dilation = (draw(st.integers(1, most)) for most in (5, 4, 3))
    pad, after = draw(st.integers(0, 6)), draw(st.integers(0, 6))
    span = (kernel - 1) * dilation
    inputs = draw(st.integers(max(span + 1 - pad - after, 1), 20))
    return inputs, (inputs + pad + after - span - 1) // stride + 1, kernel, stride, pad, dilation


def read_by(reach, size, outputs, pitch=None):
    """Each (output, tap, pixel). With a pitch, offsets run on into the next row."""
    found = set()
    for output in range(outputs):
        position, phase = divmod(output, len(reach.phases))
        taps, first_tap, first_offset = reach.phases[phase]
        for i in range(taps):
            place = position * reach.step + first_offset + i * reach.offset_step
            rows_on, place = divmod(place, pitch) if pitch else (0, place)
            if 0 <= (pixel := reach.first + place) < size:
                found.add((output, first_tap + i * reach.tap_step, pixel + rows_on * size))
    return found


@given(axes())
def test_a_reach_pairs_pixels_as_the_definition_does(axis):
    inputs, outputs, kernel, stride, pad, dilation = axis
    pairs = {
        (output, tap, pixel)
        for output in range(outputs)
        for tap in range(kernel)
        if 0 <= (pixel := output * stride + tap * dilation - pad) < inputs
    }
    for reach, size, count, expected in (
        (forward_reach(*axis[1:]), inputs, outputs, pairs),
        (backward_reach(inputs, *axis[2:]), outputs, inputs, {pair[::-1] for pair in pairs}),
    ):
        assert read_by(reach, size, count) == expected
        if reach.can_reuse:
            assert read_by(reach, size, count, reach.with_padding(size).positions) == expected


def call_of(kind, x, weight, y, **fusion):
    if kind == FORWARD:
        return Call(x, weight, y, **fusion)
    if kind == INPUT_GRADIENT:
        return Call(None, weight, y, x_grad=x)
    return Call(x, None, y, weight_grad=weight)


def problem_of(kind, g, call, precision):
    return Problem(*planning.problem_of(kind, g, call))._replace(tf32=precision == "tf32")


@pytest.mark.parametrize("name", GEOMETRIES)
@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_plans_fit_and_differ_in_name(name, precision):
    g = GEOMETRIES[name]
    shapes = g.x_shape, g.weight_shape, g.y_shape
    tensors = [torch.empty(shape, dtype=TYPES[precision]) for shape in shapes]
    for kind in KINDS:
        problem = problem_of(kind, g, call_of(kind, *tensors), precision)
        plans = [offer.plan for offer in hopper.offers(H100, problem, EVERY_PLAN)]
        assert len({plan.name for plan in plans}) == len(plans) > 0
        assert max(plan.shared_bytes for plan in plans) <= H100.shared_bytes


@pytest.fixture
def card():
    torch.manual_seed(0)
    return cards.card(torch.cuda.current_device())


def hopper_offers(card, problem, count):
    if not card.is_hopper:
        pytest.skip("the kernels are for Hopper")
    # On so few multiprocessors, small convolutions take several waves.
    few = card._replace(multiprocessors=6, resident_clusters=(6, 3))
    offers = [offer for each in (card, few) for offer in hopper.offers(each, problem, EVERY_PLAN)]
    assert offers
    return random.Random(count).sample(offers, min(count, len(offers)))


def winograd_offers(card, problem, count):
    return winograd.offers(card, problem)


def operands(g, dtype, last, make=lambda shape: torch.randint(-2, 3, shape, device="cuda")):
    format = torch.channels_last if last else torch.contiguous_format
    shapes = g.x_shape, g.weight_shape, g.y_shape
    return [make(shape).to(dtype).contiguous(memory_format=format) for shape in shapes]


def exact_results(g, x, weight, y):
    """By the definition: cuDNN's own transforms would blur infinities."""
    window = (g.stride_h, g.stride_w), g.padding, (g.dilation_h, g.dilation_w), g.groups
    x, weight = x.double().requires_grad_(), weight.double().requires_grad_()
    with torch.backends.cudnn.flags(enabled=False):
        out = reference.convolved(x, weight, None, *window)
        x_grad, weight_grad = torch.autograd.grad(out, (x, weight), y.double())
    return {FORWARD: out.detach(), INPUT_GRADIENT: x_grad, WEIGHT_GRADIENT: weight_grad}


def results(card, offers_of, kind, g, precision, tensors, count=10, **fusion):
    """Each plan's name and result, after checking that it wrote nothing else."""
    place = {FORWARD: 2, INPUT_GRADIENT: 0, WEIGHT_GRADIENT: 1}[kind]
    like = tensors[place]
    memory = like.new_empty(like.numel() + 2 * MARGIN)
    out = memory.as_strided(like.shape, like.stride(), MARGIN)
    call = call_of(kind, *tensors[:place], out, *tensors[place + 1 :], **fusion)
    for offer in offers_of(card, problem_of(kind, g, call, precision), count):
        memory.fill_(UNTOUCHED)
        offer.plan.config.run(like.get_device(), call)
        assert (torch.cat([memory[:MARGIN], memory[-MARGIN:]]) == UNTOUCHED).all(), offer.plan.name
        yield f"{kind} by {offer.plan.name}", out


def check_whole_numbers(card, offers_of, g, precision, last, kinds=KINDS):
    tensors = operands(g, TYPES[precision], last)
    exact = exact_results(g, *tensors)
    for kind in kinds:
        for name, out in results(card, offers_of, kind, g, precision, tensors):
            assert torch.equal(out, exact[kind].to(out.dtype)), name
    residual, kept = tensors[2], torch.empty_like(tensors[2])
    bias = residual.new_ones(g.filters).cumsum(0) % 5
    fusion = {"bias": bias, "residual": residual, "kept": kept, "activation": "relu"}
    biased = exact[FORWARD] + bias.view(-1, 1, 1)
    # The sum may be rounded before the residual is added, as it is in torch.
    totals = (biased + residual).to(kept.dtype), biased.to(kept.dtype) + residual
    for name, out in results(card, offers_of, FORWARD, g, precision, tensors, 3, **fusion):
        assert any(torch.equal(kept, total) for total in totals), name
        assert torch.equal(out, kept.relu()), name
    fusion = {"bias": bias, "activation": "relu"}
    for name, out in results(card, offers_of, FORWARD, g, precision, tensors, 2, **fusion):
        assert torch.equal(out, biased.to(out.dtype).relu()), name


@pytest.mark.gpu
@pytest.mark.parametrize("name", GEOMETRIES)
@pytest.mark.parametrize(
    ("precision", "last"),
    [("bf16", True), ("fp16", False), ("fp32", True), ("tf32", True), ("tf32", False)],
)
def test_a_tiling_stores_each_sum_and_nothing_else(card, name, precision, last):
    check_whole_numbers(card, hopper_offers, GEOMETRIES[name], precision, last)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["square", "strided", "pointwise"])
@pytest.mark.parametrize(("precision", "last"), [("bf16", True), ("fp32", True), ("tf32", False)])
def test_both_gradients_follow_their_inputs_and_precede_their_readers(card, name, precision, last):
    g = GEOMETRIES[name]
    x, weight, y = operands(g, TYPES[precision], last)
    exact = exact_results(g, x, weight, y)
    expected = [2 * exact[kind].to(x.dtype) for kind in KINDS[1:]]
    call = Call(x, weight, y, x_grad=torch.empty_like(x), weight_grad=torch.empty_like(weight))
    offers = hopper_offers(card, problem_of(GRADIENTS, g, call, precision), 8)
    assert any("beside" in offer.plan.name for offer in offers)
    half = y / 2
    for offer in offers:
        for result in call.x_grad, call.weight_grad:
            result.fill_(math.nan)
        # Queued behind a wait, and all our own kernels, so that each starts as early as it may.
        torch.cuda._sleep(500_000)
        offer.plan.config.run(x.get_device(), call._replace(y=hpc_ops.add(half, half)))
        doubled = [hpc_ops.add(result, result) for result in (call.x_grad, call.weight_grad)]
        assert all(map(torch.equal, doubled, expected)), offer.plan.name


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("widths", [(24, 144), (200, 40), (136, 256), (72, 328)], ids=str)
def test_a_pointwise_layer_has_both_gradients_from_one_kernel(card, widths, precision):
    g = geometry((5, widths[0], 23, 19), widths[1], (1, 1), pad=(0, 0, 0, 0))
    x, weight, y = operands(g, TYPES[precision], True)
    exact = exact_results(g, x, weight, y)
    memory = x.new_empty(x.numel() + 2 * MARGIN)
    x_grad = memory.as_strided(x.shape, x.stride(), MARGIN)
    call = Call(x, weight, y, x_grad=x_grad, weight_grad=torch.empty_like(weight))
    offers = hopper_offers(card, problem_of(GRADIENTS, g, call, precision), EVERY_PLAN)
    fused = [offer.plan for offer in offers if "fused" in offer.plan.name]
    assert fused
    for plan in fused:
        memory.fill_(UNTOUCHED)
        call.weight_grad.fill_(UNTOUCHED)
        plan.config.run(x.get_device(), call)
        assert (memory == UNTOUCHED).sum() == 2 * MARGIN, plan.name
        assert torch.equal(x_grad, exact[INPUT_GRADIENT].to(x.dtype)), plan.name
        assert torch.equal(call.weight_grad, exact[WEIGHT_GRADIENT].to(x.dtype)), plan.name


@pytest.mark.gpu
def test_both_gradients_replay_in_a_graph(card):
    x, weight, y = operands(SQUARE, torch.bfloat16, True)
    call = Call(x, weight, y, x_grad=torch.empty_like(x), weight_grad=torch.empty_like(weight))
    offers = hopper_offers(card, problem_of(GRADIENTS, SQUARE, call, "bf16"), EVERY_PLAN)
    plans = [offer.plan for offer in offers if "beside" in offer.plan.name][:3]
    assert plans
    for plan in plans:
        plan.config.run(x.get_device(), call)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            plan.config.run(x.get_device(), call)
        y.copy_(operands(SQUARE, torch.bfloat16, True)[2])
        graph.replay()
        exact = exact_results(SQUARE, x, weight, y)
        assert torch.equal(call.x_grad, exact[INPUT_GRADIENT].to(x.dtype)), plan.name
        assert torch.equal(call.weight_grad, exact[WEIGHT_GRADIENT].to(x.dtype)), plan.name


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["square", "groups", "more_padding_than_span"])
@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp32"])
def test_winograd_stores_each_sum_and_nothing_else(card, name, precision):
    check_whole_numbers(card, winograd_offers, GEOMETRIES[name], precision, True, KINDS[:2])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("offers_of", "precision"),
    [(hopper_offers, "fp32"), (hopper_offers, "tf32"), (winograd_offers, "fp32")],
)
def test_fp32_has_infinities_and_nan_where_the_definition_does(card, offers_of, precision):
    x, weight, y = tensors = operands(SQUARE, torch.float32, True)
    x[0, 3, 4, 5], x[1, 9, 7, 7], x[2, 70, 12, 3] = math.inf, -math.inf, math.nan
    y[0, 5, 8, 8], y[1, 100, 2, 9] = -math.inf, math.nan
    weight *= 1 + 2**-12
    exact = exact_results(SQUARE, *tensors)
    for kind in KINDS:
        for name, out in results(card, offers_of, kind, SQUARE, precision, tensors, 4):
            for test in torch.isnan, torch.isposinf, torch.isneginf:
                assert torch.equal(test(out), test(exact[kind])), name


@pytest.mark.gpu
@pytest.mark.parametrize("exponent", [-149, -130, 0, 104])
def test_fp32_keeps_every_bit_over_its_whole_range(card, exponent):
    """One weight in each filter is not zero, so that each output is one product, and exact."""
    g = GEOMETRIES["pointwise"]
    x, weight, y = operands(g, torch.float32, True)
    x.copy_(torch.randint_like(x, -(2**24) + 1, 2**24).double() * 2.0**exponent)
    x[0, 0] = (2**24 - 1) * 2.0**exponent
    picked = torch.arange(g.filters, device="cuda") % g.channels
    factor = 2.0**60 if exponent < 0 else 2.0**-60
    weight.zero_()[torch.arange(g.filters), picked] = factor
    for name, out in results(card, hopper_offers, FORWARD, g, "fp32", [x, weight, y], 4):
        assert torch.equal(out, x[:, picked] * factor), name
