"""Schemas, messages, routes and FLOP counts."""

import pytest
import torch
from expecttest import assert_expected_inline
from torch.utils.flop_counter import FlopCounterMode

import hpc_ops
from tests.contract import Make
from tests.contract.memory import offset, transposed
from tests.gemm.cases import stock_linear, whole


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
    def complaint(name, *args, **kwargs):
        with pytest.raises(RuntimeError):
            (stock_linear if name == "linear" else getattr(torch, name))(*args, **kwargs)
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
        complaint("mm", x, make(16)),
        complaint("mm", x, weight.T, torch.float16),
        complaint("mm", x.float(), weight.T.float(), torch.bfloat16),
        complaint("mm", x, weight.T, out=make(5, 8).detach()),
        complaint("mm", x.detach(), weight.T.detach(), out=make(5, 8).detach().half()),
        complaint("bmm", x, weight.T),
        complaint("bmm", make(2, 5, 16), make(1, 16, 8)),
        complaint("baddbmm", make(3, 5, 8), make(2, 5, 16), make(2, 16, 8)),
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
hpc_ops.addmm: expected `input` to have dtype torch.bfloat16, got torch.float16
hpc_ops.mm: expected `mat2` to be a matrix, got shape [16]
hpc_ops.mm: expected `out_dtype` to be torch.bfloat16 or torch.float32, got torch.float16
hpc_ops.mm: expected `out_dtype` to be torch.float32, got torch.bfloat16
hpc_ops.mm: expected `out` to be None, since a tensor requires grad, got a tensor
hpc_ops.mm: expected `out` to have dtype torch.bfloat16, got torch.float16
hpc_ops.bmm: expected `input` to be a batch of matrices, got shape [5, 16]
hpc_ops.bmm: expected `mat2` to have 2 matrices, as `input` has, got shape [1, 16, 8]
hpc_ops.baddbmm: expected `input` to broadcast to [2, 5, 8], got [3, 5, 8]""",
    )


@pytest.mark.parametrize("where", [None, "meta"])
def test_an_unknown_activation_is_refused_on_every_route(make, where):
    with pytest.raises(
        ValueError, match=r"expected `activation` to be one of .*'gelu'.*got 'tanh'"
    ):
        hpc_ops.linear(make(5, 16).to(where), make(8, 16).to(where), activation="tanh")


OUT_CALLS = {
    "matmul": ((2, 1, 5, 16), (3, 16, 8)),
    "mm": ((5, 16), (16, 8)),
    "bmm": ((3, 5, 16), (3, 16, 8)),
    "addmm": ((8,), (5, 16), (16, 8)),
    "baddbmm": ((5, 8), (3, 5, 16), (3, 16, 8)),
}


@pytest.mark.parametrize("layout", [torch.clone, transposed, offset, lambda out: out.new_empty(0)])
@pytest.mark.parametrize("name", OUT_CALLS)
def test_out_is_filled(make, name, layout):
    args = [whole(make, *shape) for shape in OUT_CALLS[name]]
    expected = getattr(torch, name)(*args)
    out = layout(torch.zeros_like(expected))
    version = out._version
    assert getattr(hpc_ops, name)(*args, out=out) is out
    assert torch.equal(out, expected) and out._version > version


def test_out_may_be_the_addend(make):
    c, a, b = whole(make, 200, 136), whole(make, 200, 16), whole(make, 16, 136)
    expected = torch.addmm(c, a, b)
    assert torch.equal(hpc_ops.addmm(c, a, b, out=c), expected)


def test_out_of_another_shape_is_resized_with_torchs_warning(make):
    a, b, out = whole(make, 5, 16), whole(make, 16, 8), whole(make, 8, 5)
    with pytest.warns(UserWarning, match="resized"):
        assert torch.equal(hpc_ops.mm(a, b, out=out), a @ b)


def test_out_is_filled_by_compiled_code(make):
    a, b, out = whole(make, 5, 16), whole(make, 16, 8), whole(make, 5, 8)
    torch.compile(lambda: hpc_ops.mm(a, b, out=out), fullgraph=True, backend="aot_eager")()
    assert torch.equal(out, a @ b)


def test_autocast_leaves_alone_a_product_that_names_its_output(device):
    a, b = (torch.full((1, 1), value, device=device) for value in (257.0, 1.0))
    with torch.autocast(device, torch.bfloat16):
        assert hpc_ops.mm(a, b).item() == 256
        assert hpc_ops.mm(a, b, out=torch.empty_like(a)).item() == 257
        assert hpc_ops.addmm(a, b.bfloat16(), b.bfloat16(), torch.float32).item() == 258


def test_out_dtype_works_on_the_reference_path():
    a, b = torch.tensor([[256, 1]]).bfloat16(), torch.ones(2, 1).bfloat16()
    assert hpc_ops.mm(a, b, torch.float32).item() == 257
    assert hpc_ops.matmul(input=a, other=b, out_dtype=torch.float32).item() == 257
    assert hpc_ops.linear(a, b.T, b[0].float(), out_dtype=torch.float32).item() == 258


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
    assert [call.vendor for call in calls if call.op == "linear"] == [False] * 3
