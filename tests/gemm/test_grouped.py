"""grouped_mm: any sizes and offsets, isolation between groups, messages and plans."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import hpc_ops
from hpc_ops.gemm.grouped.planning import planner
from tests.contract import FLOATS, Call, Make
from tests.contract.memory import offset, sliced, stepped, transposed
from tests.contract.planning import H100, assert_plans_fit
from tests.contract.trial import Trial, noting
from tests.gemm.cases_grouped import (
    FORMS,
    case,
    factor_shapes,
    factors,
    offsets,
    stock_grouped_mm,
)

each_form = pytest.mark.parametrize("form", FORMS)
FLIPS = (), (0,), (1,), (0, 1)


@pytest.fixture
def make(device):
    return Make(device, torch.bfloat16)


def every_plan(call):
    """grouped_mm by each plan in turn. On the CPU there is just the one."""
    if not call.args[0].is_cuda:
        return {"reference": hpc_ops.grouped_mm}
    plans = hpc_ops.candidates(hpc_ops.grouped_mm, *call.args, **call.kwargs)
    return {plan.name: partial(hpc_ops.grouped_mm, algorithm=plan.name) for plan in plans}


def check_every_plan(call):
    trial = Trial(case("drawn", None), call)
    for name, function in every_plan(call).items():
        with noting(name):
            trial.check(function)


@given(
    data=st.data(),
    form=st.sampled_from(FORMS),
    sizes=st.lists(st.sampled_from([0, 1, 7, 8, 33, 64, 129, 200, 257]), min_size=1, max_size=5),
    tail=st.sampled_from([0, 3, 300]),
    sides=st.tuples(*[st.sampled_from([1, 8, 17, 64, 136, 264])] * 2),
    dtype=st.sampled_from(FLOATS),
)
def test_any_sizes_and_layouts(device, data, form, sizes, tail, sides, dtype):
    call = factors(form, sizes, tail, *sides)(Make(device, dtype))
    layouts = st.sampled_from([lambda tensor: tensor, transposed, sliced, stepped, offset])
    Trial(case("drawn", None), call.map(lambda tensor: data.draw(layouts)(tensor))).check()


@each_form
@pytest.mark.parametrize("flip", FLIPS, ids=str)
def test_every_plan_in_every_major_order(form, flip, make):
    # Slices of each width that wgmma is compiled for.
    sizes = 5, 40, 0, 70, 100, 130, 170, 200, 256, 530
    check_every_plan(factors(form, sizes, 3, 264, 136, flip=flip)(make))


@each_form
@pytest.mark.parametrize("sides", [(136, 72), (37, 51)], ids=str)
def test_every_plan_with_a_bias_and_an_fp32_output(form, sides, make):
    bias = (3, sides[0]) if form == "rows" else (3, sides[0], 1)
    inputs = factors(form, (5, 0, 270), 4, *sides, bias=bias, out_dtype=torch.float32)
    # Sixteenths sum exactly. Otherwise the error depends on whether a library splits K.
    check_every_plan(inputs(make).map(lambda t: _in_sixteenths(t) if t.is_floating_point() else t))


def _in_sixteenths(tensor):
    return (tensor.detach() * 16).round().div(16).requires_grad_()


@each_form
def test_thousands_of_groups(form, make):
    draw = random.Random(0)
    sizes = [0] * 300 + [draw.choice([0, 0, 0, 1, 3]) for _ in range(1900)]
    call = factors(form, sizes, 5, 8, 16)(make).map(torch.Tensor.detach)
    check_every_plan(call)


@each_form
@pytest.mark.parametrize(
    "ends",
    [(-5, 9, 30), (20, 7, 33), (5, 1000, 12), (2**31 - 1, -(2**31), 3), (-1, -1, -1)],
    ids=str,
)
def test_bad_offsets_are_held_in_order_and_in_range(form, ends, make):
    call = factors(form, (0, 0, 0), 40, 24, 16)(make)
    check_every_plan(call.replace({"offs": make.tensor(ends, torch.int32)}))


@each_form
@pytest.mark.parametrize("flip", FLIPS, ids=str)
def test_nan_in_other_groups_and_in_the_tail_does_not_leak(form, flip, make):
    clean = factors(form, (3, 70, 5, 9), 9, 24, 16, flip=flip)(make).map(torch.Tensor.detach)
    dirty = clean.map(torch.clone)
    a, b = dirty.args
    for cut in {"rows": [a], "columns": [b.mT], "depth": [a.mT, b]}[form]:
        cut[:3] = cut[73:78] = cut[87:] = torch.nan
    rows = torch.arange(96)
    spared = torch.tensor([1, 3]) if form == "depth" else (rows >= 3) & ((rows < 73) | (rows >= 78))
    for name, function in every_plan(clean).items():
        results = [function(*call.args, **call.kwargs).cpu() for call in (clean, dirty)]
        expected, got = (out.mT[spared] if form == "columns" else out[spared] for out in results)
        assert torch.equal(got, expected), name


def test_idle_experts_and_the_tail_get_zero_gradients(make):
    x, weights = make.tensor(torch.ones(10, 8)), make.tensor(torch.ones(4, 8, 16))
    out = hpc_ops.grouped_mm(x, weights, offs=offsets([3, 0, 5, 0], make.device))
    out.sum().backward()
    assert out[:, 0].tolist() == [8] * 8 + [0] * 2
    assert x.grad[:, 0].tolist() == [16] * 8 + [0] * 2
    assert weights.grad.flatten(1).unique(dim=1).flatten().tolist() == [3, 0, 5, 0]


@each_form
@pytest.mark.parametrize("size", [(0, 8, 8), (5, 0, 8), (5, 8, 0)], ids=str)
def test_empty_dimensions(form, size, make):
    total, side, other = size
    bias = {"rows": (2, side), "columns": (2, side, 1), "depth": None}[form] if side else None
    Trial(case("empty", None), factors(form, (0, total), 0, side, other, bias=bias)(make)).check()


def test_no_groups(make):
    none = offsets([], make.device)
    assert not hpc_ops.grouped_mm(make(5, 8), make(0, 8, 16), offs=none).any()
    assert hpc_ops.grouped_mm(make(5, 8), make(8, 16), offs=none).shape == (0, 5, 16)


def test_gradients_have_their_factors_layouts(make):
    call = factors("rows", flip=(1,))(make)
    out = hpc_ops.grouped_mm(*call.args, **call.kwargs)
    gradients = torch.autograd.grad(out, call.args, torch.ones_like(out))
    assert [g.stride() for g in gradients] == [factor.stride() for factor in call.args]


@each_form
def test_it_is_differentiable_twice(form, device):
    def with_gradients(function, a, b, offs):
        out = function(a, b, offs=offs)
        return torch.autograd.grad(out.square().sum(), (a, b), create_graph=True)

    call = factors(form, (3, 0, 9), 2, 8, 16)(Make(device, torch.float32))
    gradients = (
        torch.autograd.grad(sum(g.sum() for g in first), call.args)
        for function in (hpc_ops.grouped_mm, stock_grouped_mm)
        for first in [with_gradients(function, *call.args, **call.kwargs)]
    )
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("form", [*FORMS, "batches"])
def test_it_agrees_with_torch(form, make):
    call = Call(make(3, 16, 32), make(3, 32, 24))
    if form != "batches":
        call = factors(form, (16, 8, 40), 0, 24, 32)(make)
    ours, stock = (f(*call.args, **call.kwargs) for f in (hpc_ops.grouped_mm, F.grouped_mm))
    torch.testing.assert_close(ours, stock, check_stride=True)


@each_form
def test_fp64_takes_the_reference(form):
    call = factors(form, (3, 0, 9), 2, 5, 7)(Make("cpu", torch.float64))
    results = (f(*call.args, **call.kwargs) for f in (hpc_ops.grouped_mm, stock_grouped_mm))
    torch.testing.assert_close(*results)


@pytest.mark.gpu
@each_form
def test_a_graph_follows_new_offsets(form, make):
    call = factors(form, (100, 100, 100), 4)(make).map(torch.Tensor.detach)
    run = partial(hpc_ops.grouped_mm, *call.args, **call.kwargs)
    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = run()
    for sizes in (0, 301, 2), (1, 0, 0), (0, 0, 0):
        call.kwargs["offs"].copy_(offsets(sizes, "cuda"))
        graph.replay()
        assert torch.equal(out, run())


@pytest.mark.gpu
@pytest.mark.parametrize("algorithm", [None, "pipelined"])
def test_a_matrix_past_two_to_the_31_elements(algorithm, make):
    memory = torch.empty(2**31 + 1024, device="cuda", dtype=torch.bfloat16)
    weights = memory.as_strided((3, 16, 24), (2**30, 24, 1)).copy_(make(3, 16, 24).detach())
    run = partial(hpc_ops.grouped_mm, offs=offsets([2, 3, 4], "cuda"), algorithm=algorithm)
    x = make(9, 16)
    assert torch.equal(run(x, weights), run(x, weights.contiguous()))


def test_schema_and_flops(make):
    assert_expected_inline(
        str(torch.ops.hpc_ops.grouped_mm.default._schema),
        """hpc_ops::grouped_mm(Tensor mat_a, Tensor mat_b, Tensor offs, Tensor? bias, ScalarType? out_dtype, str? algorithm) -> Tensor""",
    )
    call = factors("rows", (4, 6), 0, 24, 16)(make)
    with FlopCounterMode(display=False) as counter:
        hpc_ops.grouped_mm(*call.args, **call.kwargs).sum().backward()
    assert counter.get_total_flops() == 3 * 2 * 10 * 24 * 16


def test_mistakes_name_the_argument(make):
    def complaint(*args, **kwargs):
        with pytest.raises(RuntimeError) as caught:
            hpc_ops.grouped_mm(*args, **kwargs)
        return str(caught.value)

    x, weights, offs = make(5, 16), make(2, 16, 8), offsets([2, 3], make.device)
    messages = [
        complaint(make(16), weights, offs=offs),
        complaint(x, make(2, 24, 8), offs=offs),
        complaint(x, weights.half(), offs=offs),
        complaint(x, weights),
        complaint(x, weights, offs=offs.long()),
        complaint(x, weights, offs=offs[:1]),
        complaint(x, weights[0], offs=offs[None]),
        complaint(make(2, 5, 16), weights, offs=offs),
        complaint(make(3, 5, 16), weights),
        complaint(x, weights, offs=offs, out_dtype=torch.float16),
        complaint(x, weights, offs=offs, bias=make(5, 8)),
        complaint(x, weights, offs=offs, bias=make(9)),
        complaint(x, weights, offs=offs, bias=make(8).float()),
    ]
    assert_expected_inline(
        "\n".join(messages),
        """\
hpc_ops.grouped_mm: expected `mat_a` to have 2 or 3 dimensions, got shape [16]
hpc_ops.grouped_mm: expected `mat_b` to have 16 rows, since `mat_a` has shape [5, 16], got shape [2, 24, 8]
hpc_ops.grouped_mm: expected `mat_b` to have dtype torch.bfloat16, got torch.float16
hpc_ops.grouped_mm: expected `offs` to be a tensor, since a factor is 2D, got None
hpc_ops.grouped_mm: expected `offs` to have dtype torch.int32, got torch.int64
hpc_ops.grouped_mm: expected `offs` to have shape [2], got [1]
hpc_ops.grouped_mm: expected `offs` to have 1 dimension, got shape [1, 2]
hpc_ops.grouped_mm: expected `offs` to be None for two 3D factors, got a tensor
hpc_ops.grouped_mm: expected `mat_b` to have 3 matrices, as `mat_a` has, got shape [2, 16, 8]
hpc_ops.grouped_mm: expected `out_dtype` to be torch.bfloat16 or torch.float32, got torch.float16
hpc_ops.grouped_mm: expected `bias` to have 1 or 2 rows, got [5, 8]
hpc_ops.grouped_mm: expected `bias` to broadcast to [2, 1, 8], got [9]
hpc_ops.grouped_mm: expected `bias` to have dtype torch.bfloat16, got torch.float32""",
    )


def _problem(form, groups, total, side, other, dtype=torch.bfloat16):
    shapes = factor_shapes(form, groups, total, side, other)
    placements = ((shape, torch.empty(shape, device="meta").stride(), True) for shape in shapes)
    return *placements, groups, dtype, dtype, False


def test_plans_fit_every_card():
    sizes = (1, 1, 1, 1), (128, 512, 1536, 2048), (8, 70_000, 333, 77), (70_000, 9, 8, 8)
    assert_plans_fit(
        planner, (_problem(f, *size, dtype) for f in FORMS for size in sizes for dtype in FLOATS)
    )


def test_a_size_past_the_limit_is_refused():
    with pytest.raises(RuntimeError, match=r"less than 2\^31"):
        planner.propose(H100, *_problem("rows", 2, 2**31, 8, 8))
