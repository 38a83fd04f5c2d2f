"""Schemas, messages, routes and FLOP counts."""

import pytest
import torch
from expecttest import assert_expected_inline
from torch.utils.flop_counter import FlopCounterMode

import hpc_ops
from tests.contract import Make
from tests.gemm.cases import lacks_kernel, stock_linear

pytestmark = pytest.mark.skipif(lacks_kernel(), reason="stock torch serves this card")


@pytest.fixture
def make(device):
    return Make(device, torch.bfloat16)


def test_schemas():
    ops = torch.ops.hpc_ops.linear, torch.ops.hpc_ops.linear_epilogue_backward
    assert_expected_inline(
        "\n".join(str(op.default._schema) for op in ops),
        """\
hpc_ops::linear(Tensor input, Tensor weight, Tensor? bias, Tensor? residual, float alpha, float beta, str? activation, bool keep, ScalarType? out_dtype, str? algorithm) -> (Tensor, Tensor?)
hpc_ops::linear_epilogue_backward(Tensor grad, Tensor? saved, str? activation, bool sums) -> (Tensor?, Tensor?)""",
    )


def test_mistakes_raise_what_torch_raises_and_name_the_argument(make):
    stock = {"linear": stock_linear, "matmul": torch.matmul, "addmm": torch.addmm}

    def complaint(name, *args, **kwargs):
        with pytest.raises(RuntimeError):
            stock[name](*args, **kwargs)
        with pytest.raises(RuntimeError) as caught:
            getattr(hpc_ops, name)(*args, **kwargs)
        return str(caught.value)

    x, weight = make(5, 16), make(8, 16)
    messages = [
        complaint("linear", x, make(8, 24)),
        complaint("linear", make(), weight),
        complaint("linear", x, make(2, 8, 16)),
        complaint("linear", x, weight.half()),
        complaint("linear", x, weight, make(9)),
        complaint("linear", x, weight, make(3, 8)),
        complaint("linear", x, weight, make(8).float()),
        complaint("linear", x, weight, residual=make(4, 8)),
        complaint("matmul", x, weight),
        complaint("matmul", x, make()),
        complaint("matmul", x, weight.T.half()),
        complaint("matmul", make(2, 5, 16), make(3, 16, 8)),
        complaint("addmm", make(8), make(1, 5, 16), weight.T),
        complaint("addmm", make(4, 8), x, weight.T),
        complaint("addmm", make(8).half(), x, weight.T),
    ]
    assert_expected_inline(
        "\n".join(messages),
        """\
hpc_ops.linear: expected `input` to end in size 24, since `weight` has shape [8, 24], got shape [5, 16]
hpc_ops.linear: expected `input` to end in size 16, since `weight` has shape [8, 16], got shape []
hpc_ops.linear: expected `weight` to have 1 or 2 dimensions, got [2, 8, 16]
hpc_ops.linear: expected `weight` to have dtype torch.bfloat16, got torch.float16
hpc_ops.linear: expected `bias` to have shape [8], got [9]
hpc_ops.linear: expected `bias` to broadcast to [5, 8], got [3, 8]
hpc_ops.linear: expected `bias` to have dtype torch.bfloat16, got torch.float32
hpc_ops.linear: expected `residual` to broadcast to [5, 8], got [4, 8]
hpc_ops.matmul: expected `other` to have 16 rows, since `input` has shape [5, 16], got shape [8, 16]
hpc_ops.matmul: expected `other` to have at least 1 dimension, got a scalar
hpc_ops.matmul: expected `other` to have dtype torch.bfloat16, got torch.float16
hpc_ops.matmul: expected `other` to have batch dimensions that broadcast with [2], got [3]
hpc_ops.addmm: expected `mat1` to be a matrix, got shape [1, 5, 16]
hpc_ops.addmm: expected `input` to broadcast to [5, 8], got [4, 8]
hpc_ops.addmm: expected `input` to have dtype torch.bfloat16, got torch.float16""",
    )


@pytest.mark.parametrize("where", [None, "meta"])
def test_an_unknown_activation_is_refused_on_every_route(make, where):
    with pytest.raises(
        ValueError, match=r"expected `activation` to be one of .*'gelu'.*got 'tanh'"
    ):
        hpc_ops.linear(make(5, 16).to(where), make(8, 16).to(where), activation="tanh")


def test_out_is_filled_by_stock_torch(make):
    a, b, out = (make(8, 8).detach() for _ in range(3))
    with hpc_ops.settings(strict=False):
        assert hpc_ops.matmul(a, b, out=out) is out and torch.equal(out, a @ b)
        assert hpc_ops.addmm(a, a, b, out=out) is out and torch.equal(out, a.addmm(a, b))


def test_the_flop_counter_counts_forward_and_backward(make):
    with FlopCounterMode(display=False) as counter:
        hpc_ops.linear(make(3, 5, 16), make(8, 16)).sum().backward()
        hpc_ops.matmul(make(3, 5, 16), make(3, 16, 8))
    assert counter.get_total_flops() == 4 * 2 * 15 * 8 * 16


def test_a_weights_gradient_comes_in_its_layout(make):
    for weight in (make(8, 16), make(16, 8).T):
        (gradient,) = torch.autograd.grad(hpc_ops.linear(make(5, 16), weight).sum(), weight)
        assert gradient.stride() == weight.stride()


@pytest.mark.gpu
def test_forward_and_both_gradients_run_on_the_kernel(make):
    with hpc_ops.explain() as calls:
        hpc_ops.linear(make(256, 64), make(128, 64), make(128), activation="gelu").sum().backward()
    assert [call.algorithm for call in calls if call.op == "linear"] == ["wgmma"] * 3
