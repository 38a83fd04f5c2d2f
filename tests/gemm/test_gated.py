"""What gated_linear promises beyond the contract."""

from functools import partial
from itertools import product

import pytest
import torch
from expecttest import assert_expected_inline
from torch.utils.flop_counter import FlopCounterMode

import hpc_ops
from hpc_ops.gemm.gated.plans import planner
from hpc_ops.profiling.accuracy import assert_accurate
from tests.contract import Call, Make
from tests.contract.planning import assert_plans_fit
from tests.contract.trial import Trial
from tests.gemm.cases_gated import case, formula, layer


def check(device, inputs, function=None):
    Trial.of(case("edge", inputs), device, torch.bfloat16).check(function)


def test_schema_and_messages(device):
    make = Make(device, torch.bfloat16)

    def complaint(*args, kind=RuntimeError):
        with pytest.raises(kind) as caught:
            hpc_ops.gated_linear(*args)
        return str(caught.value)

    x, weight = make(5, 16), make(8, 16)
    lines = [
        str(torch.ops.hpc_ops.gated_linear.default._schema),
        complaint(x, make(2, 8, 16)),
        complaint(x, make(7, 16)),
        complaint(x, weight, make(9, 16)),
        complaint(make(5, 24), weight, weight),
        complaint(x, weight, weight.half()),
        complaint(x, weight, weight, "swish", kind=ValueError),
    ]
    assert_expected_inline(
        "\n".join(lines),
        """\
hpc_ops::gated_linear(Tensor x, Tensor gate_weight, Tensor? up_weight, str activation, bool keep, str? algorithm) -> (Tensor, Tensor?, Tensor?)
hpc_ops.gated_linear: expected `gate_weight` to be a matrix, got shape [2, 8, 16]
hpc_ops.gated_linear: expected `gate_weight` to have an even number of rows when `up_weight` is None, got shape [7, 16]
hpc_ops.gated_linear: expected `up_weight` to have shape [8, 16], got [9, 16]
hpc_ops.gated_linear: expected `x` to end in size 16, since `gate_weight` has shape [8, 16], got shape [5, 24]
hpc_ops.gated_linear: expected `up_weight` to have dtype torch.bfloat16, got torch.float16
hpc_ops.gated_linear: expected `activation` to be one of 'relu', 'gelu', 'gelu_tanh', 'silu', 'sigmoid', got 'swish'""",
    )


@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 16), (5, 0, 16), (5, 8, 0)])
def test_empty_sides(device, m, n, k, joined):
    check(device, partial(layer, (m,), n, k, joined=joined))


def test_weights_may_be_halves_of_one_tensor(device):
    def by_halves(x, weight):
        return hpc_ops.gated_linear(x, *weight.chunk(2))

    check(device, partial(layer, (33,), 72, 40, joined=True), by_halves)


def test_nan_stays_in_its_row_and_column(device):
    def inputs(make):
        x, gate, up = (make(*shape).detach() for shape in ((70, 40), (72, 40), (72, 40)))
        x[3, 5] = gate[9, 0] = up[71, 39] = torch.nan
        return Call(x, gate, up)

    check(device, inputs)


@pytest.mark.parametrize("joined", [False, True])
def test_double_backward(device, joined):
    def penalty_gradients(function, *inputs):
        out = function(*inputs)
        grads = torch.autograd.grad(out.square().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), inputs)

    inputs = layer((5,), 8, 16, Make(device, torch.float32), joined=joined).args
    with hpc_ops.settings(strict=False):
        ours = penalty_gradients(hpc_ops.gated_linear, *inputs)
    exact = penalty_gradients(formula, *(t.detach().double().requires_grad_() for t in inputs))
    assert_accurate(ours, penalty_gradients(formula, *inputs), exact)


def test_a_call_recorded_without_grad_can_be_trained(device):
    def recorded(x, gate, up):
        return torch.ops.hpc_ops.gated_linear(x, gate, up, "silu", False, None)[0]

    check(device, partial(layer, (9,), 24, 40), recorded)


@pytest.mark.parametrize(("frozen", "products"), [((), 6), ((1, 2), 4), ((0,), 4), ((0, 1), 3)])
def test_frozen_tensors_cost_no_products(device, frozen, products):
    inputs = layer((9,), 24, 40, Make(device, torch.bfloat16), frozen=frozen).args
    with FlopCounterMode(display=False) as counter:
        hpc_ops.gated_linear(*inputs).sum().backward()
    assert counter.get_total_flops() == products * 2 * 9 * 24 * 40


def test_frozen_weights_keep_no_input(device):
    x, *weights = layer((9,), 24, 40, Make(device, torch.bfloat16), frozen=(1, 2)).args
    out = hpc_ops.gated_linear(x, *weights)
    saved = out.grad_fn.saved_tensors
    assert all(tensor is None or tensor.shape != x.shape for tensor in saved)


def test_plans_fit_every_card():
    def dense(rows, columns):
        return (rows, columns), (columns, 1), True

    sizes = product((1, 200, 8192), (8, 50, 14336), (77, 4096))
    problems = [(dense(m, k), dense(n, k), dense(n, k), torch.bfloat16) for m, n, k in sizes]
    assert_plans_fit(planner, problems)
