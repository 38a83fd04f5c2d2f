"""Arguments, errors, writing in place, higher gradients and the modules."""

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch._dynamo.testing import EagerAndRecordGraphs

import hpc_ops
from tests.contract import Call, Case, Make
from tests.contract.trial import Trial
from tests.elementwise.cases import stock_axpby, stock_geglu, stock_swiglu
from tests.nn.judging import assert_like_stock

WRITERS = {
    "relu": lambda x: hpc_ops.relu(x, True),
    "silu": lambda x: hpc_ops.silu(x, True),
    "dropout": lambda x: hpc_ops.dropout(x, inplace=True),
    "fill_": lambda x: hpc_ops.fill_(x, 2),
    "normal_": hpc_ops.random.normal_,
}


def test_messages(device):
    x = torch.ones(2, 3, device=device, dtype=torch.float16)
    calls = [
        lambda: hpc_ops.gelu(x, "fast"),
        lambda: hpc_ops.add(x, x.T),
        lambda: hpc_ops.dropout(x, 1.5, training=False),
        lambda: hpc_ops.transpose_copy(x, 0, 2),
        lambda: hpc_ops.fill_(x, 1e5),
        lambda: hpc_ops.swiglu(x),
        lambda: hpc_ops.relu(x[:1].expand(2, 3), inplace=True),
        lambda: hpc_ops.relu(x, algorithm="padded"),
    ]
    messages = []
    for call in calls:
        with pytest.raises((RuntimeError, ValueError, IndexError)) as caught:
            call()
        messages.append(f"{caught.typename}: {caught.value}")
    assert_expected_inline(
        "\n".join(messages),
        """\
RuntimeError: hpc_ops.gelu: expected `approximate` to be 'none' or 'tanh', got 'fast'
RuntimeError: hpc_ops.add: expected `other` to broadcast with [2, 3], got [3, 2]
ValueError: hpc_ops.dropout: expected `p` to be from 0 to 1, got 1.5
IndexError: hpc_ops.transpose_copy: expected `dim1` to be from -2 to 1, got 2
RuntimeError: hpc_ops.fill_: expected `value` to be within the range of torch.float16, got 100000.0
RuntimeError: hpc_ops.gated: expected `gate` to end in an even size when `up` is None, got shape [2, 3]
RuntimeError: hpc_ops.relu: expected `input` to have a place in memory for each element (clone it first), got strides [0, 1]
ValueError: hpc_ops.relu: expected `algorithm` to be one of 'naive', 'grid_stride', 'strided', 'vectorized', got 'padded'""",
    )


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_writing_in_place_invalidates_what_autograd_saved(device, write):
    x, weight = torch.ones(8, device=device), torch.ones(8, device=device, requires_grad=True)
    y = x * weight
    assert write(x) is x
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_leaves_and_inference_tensors_are_refused_before_they_are_written(device, write):
    leaf = torch.full((8,), -1.0, device=device, requires_grad=True)
    with torch.inference_mode():
        frozen = leaf.clone()
    for x, word in ((leaf, "leaf"), (leaf[2:], "leaf"), (frozen, "inference")):
        with pytest.raises(RuntimeError, match=word):
            write(x)
        assert x.eq(-1).all()


@pytest.mark.parametrize("name", ["relu", "silu"])
def test_gradient_through_a_view_written_in_place(device, name):
    def through(function):
        def call(x):
            y = 2 * x
            function(y[1:, ::2], True)
            return y

        return call

    ours, stock = through(getattr(hpc_ops, name)), through(getattr(F, name))
    Trial.of(Case(name, lambda make: Call(make(5, 40)), ours, stock), device, torch.float32).check()


@pytest.mark.parametrize(
    ("ours", "stock", "inputs"),
    [
        (hpc_ops.sigmoid, torch.sigmoid, 1),
        (hpc_ops.gelu, F.gelu, 1),
        (hpc_ops.silu, F.silu, 1),
        (lambda x: hpc_ops.relu(x * x - 1, True), lambda x: F.relu(x * x - 1), 1),
        (lambda x: hpc_ops.silu(x * x, True), lambda x: F.silu(x * x), 1),
        (hpc_ops.swiglu, stock_swiglu, 1),
        (hpc_ops.swiglu, stock_swiglu, 2),
        (hpc_ops.geglu, stock_geglu, 2),
        (lambda x, y: hpc_ops.axpby(2, x, 3, y[0]), lambda x, y: stock_axpby(2, x, 3, y[0]), 2),
    ],
    ids=["sigmoid", "gelu", "silu", "relu_", "silu_", "joined", "swiglu", "geglu", "axpby"],
)
def test_double_backward(device, ours, stock, inputs):
    def gradients_of(function):
        def call(*args):
            with torch.enable_grad():
                return torch.autograd.grad(function(*args).square().sum(), args, create_graph=True)

        return call

    make = Make(device, torch.float32)
    call = Call(*(make(5, 40) for _ in range(inputs)))
    with hpc_ops.settings(strict=False):
        Trial(Case("", None, gradients_of(ours), gradients_of(stock)), call).check()


def test_sum_leaves_the_incoming_gradient_alone(device):
    x, r = (torch.ones(4, 8, device=device, requires_grad=True) for _ in range(2))
    total, g = hpc_ops.add(hpc_ops.gelu(x), r, alpha=2), torch.ones_like(x)
    for passes in (1, 2):
        total.backward(g, retain_graph=True)
        assert g.eq(1).all()
        assert r.grad.eq(2 * passes).all()


def test_small_factor_brings_back_a_sum_beyond_fp16(device):
    x = torch.zeros(4096, 8, device=device, dtype=torch.float16)
    bias = x[0].clone().requires_grad_()
    hpc_ops.add(x, bias, alpha=2**-10).backward(torch.full_like(x, 1024))
    assert bias.grad.eq(4096).all()


def test_arguments_without_a_kernel_get_torchs_answer(device):
    x = torch.tensor([-1.5, 2.0], device=device)
    whole = torch.tensor([1, 2], device=device)
    with hpc_ops.settings(strict=False):
        assert hpc_ops.add(x, whole).tolist() == [-0.5, 4]
        assert hpc_ops.add(whole, 0.5).tolist() == [1.5, 2.5]
        assert hpc_ops.add(x, torch.tensor(1.0)).tolist() == [-0.5, 3]
        assert hpc_ops.add(x, 1j).tolist() == [-1.5 + 1j, 2 + 1j]
        assert hpc_ops.add(x, x, out=torch.empty_like(x)).tolist() == [-3, 4]
        assert hpc_ops.cast(x, torch.int32).tolist() == [-1, 2]
        assert hpc_ops.fill_(x.clone(), x[1]).tolist() == [2, 2]
        assert hpc_ops.fill_(x[:1].clone().expand(2), 3).tolist() == [3, 3]
    assert hpc_ops.add(1, x, alpha=2).tolist() == [-2, 5]
    assert hpc_ops.cast(x, x.dtype) is x


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ReLU", {}),
        ("GELU", {}),
        ("GELU", {"approximate": "tanh"}),
        ("SiLU", {}),
        ("Sigmoid", {}),
        ("Dropout", {"p": 0}),
    ],
)
def test_modules(device, name, options):
    ours, stock = (getattr(nn, name)(**options) for nn in (hpc_ops.nn, torch.nn))
    assert_like_stock(ours, stock, Make(device, torch.bfloat16)(9, 40))


@pytest.mark.parametrize("name", ["ReLU", "SiLU", "Dropout"])
def test_modules_in_place(device, name):
    x = torch.full((100,), -1.0, device=device)
    assert getattr(hpc_ops.nn, name)(inplace=True)(x) is x
    assert x.ne(-1).all()


def test_dropout_module_rests_in_eval_mode(device):
    x = torch.ones(100, device=device)
    assert hpc_ops.nn.Dropout().eval()(x) is x


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ReLU", "GELU", "SiLU", "Sigmoid"])
def test_compiled_activations_are_left_to_the_compiler_unless_strict(device, name):
    torch.compiler.reset()
    graphs = EagerAndRecordGraphs()
    module = torch.compile(getattr(hpc_ops.nn, name)(), backend=graphs, fullgraph=True)
    for strict in (False, True):
        with hpc_ops.settings(strict=strict):
            module(torch.ones(8, device=device))
        assert ("hpc_ops.activation" in graphs.graphs[-1].code) == strict
