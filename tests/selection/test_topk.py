"""topk as a drop-in: torch's samples, its corner cases and its errors."""

from math import inf, nan

import numpy as np
import pytest
import torch
from expecttest import assert_expected_inline

import hpc_ops
from tests.contract import FLOATS
from tests.contract.opinfo import check_samples
from tests.selection.cases import stable_topk


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOATS)
def test_opinfo(device, dtype):
    def ours(input, k, dim=-1, largest=True, sorted=True):
        values, indices = hpc_ops.topk(input, k, dim, largest, sorted)
        if sorted or input.dim() == 0:
            return values, indices
        order = values.argsort(dim=dim, descending=largest, stable=True)
        return values.gather(dim, order), indices.gather(dim, order)

    def stock(input, k, dim=-1, largest=True, sorted=True):
        return (stable_topk if input.dim() else torch.topk)(input, k, dim, largest)

    check_samples("topk", ours, device, dtype, stock=stock)


def test_order_of_special_values(device):
    x = torch.tensor([0.0, nan, -inf, -0.0, inf, -nan, 0.0], device=device)
    assert hpc_ops.topk(x, 7).indices.tolist() == [1, 5, 4, 0, 3, 6, 2]
    assert hpc_ops.topk(x, 7, largest=False).indices.tolist() == [2, 0, 3, 6, 4, 1, 5]


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float64])
def test_the_cpu_breaks_ties_as_the_kernels_do(dtype):
    assert hpc_ops.topk(torch.zeros(1000, dtype=dtype), 40).indices.tolist() == list(range(40))


@pytest.mark.parametrize(("shape", "k"), [((3, 5), 0), ((0, 5), 2), ((3, 0), 0), ((), 1), ((), 0)])
def test_degenerate_shapes(device, shape, k):
    x = torch.randn(shape, device=device, requires_grad=True)
    ours, stock = hpc_ops.topk(x, k), torch.topk(x, k)
    assert type(ours) is type(stock)
    assert [t.shape for t in ours] == [t.shape for t in stock]
    assert torch.autograd.grad(ours.values.sum(), x)[0].shape == shape


def test_calls_that_stock_torch_serves(device):
    x = torch.randperm(2000, device=device)
    out = x.new_empty(0, dtype=torch.float32), x.new_empty(0)
    with hpc_ops.settings(strict=False):
        assert hpc_ops.topk(x, 2).values.tolist() == [1999, 1998]
        assert hpc_ops.topk(x.float(), 2, out=out).values is out[0]
        torch.testing.assert_close(hpc_ops.topk(x.float(), 1500), torch.topk(x.float(), 1500))
    assert out[0].tolist() == [1999, 1998]


def test_integer_like_arguments(device):
    x = torch.randn(4, 9, device=device)
    torch.testing.assert_close(hpc_ops.topk(x, np.int64(2), np.int32(0)), torch.topk(x, 2, 0))


@pytest.mark.parametrize("on_ops", [True, False])
def test_one_graph_serves_every_k(request, on_ops):
    x = torch.randn(6, 50, device=request.getfixturevalue("device") if on_ops else "cpu")
    compiled = torch.compile(
        lambda x, k: hpc_ops.topk(x, k), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    torch.testing.assert_close(compiled(x, 5), torch.topk(x, 5))
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(compiled(x, 7), torch.topk(x, 7))


def test_double_backward(device):
    x = torch.randn(4, 50, device=device, requires_grad=True)

    def curvature(function):
        (grad,) = torch.autograd.grad(function(x, 5).values.pow(3).sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), x)

    torch.testing.assert_close(curvature(hpc_ops.topk), curvature(torch.topk))


def test_errors_have_torchs_types(device):
    x = torch.zeros(3, 8, device=device)
    messages = []
    for args in [(9,), (-1,), (1, 2), (1.0,), (True,)]:
        with pytest.raises((RuntimeError, IndexError, TypeError)) as stock:
            torch.topk(x, *args)
        with pytest.raises(stock.type) as ours:
            hpc_ops.topk(x, *args)
        messages.append(str(ours.value))
    assert_expected_inline(
        "\n".join(messages),
        """\
hpc_ops.topk: expected `k` to be in the range [0, 8], got 9
hpc_ops.topk: expected `k` to be in the range [0, 8], got -1
hpc_ops.topk: expected `dim` to be in the range [-2, 1], got 2
hpc_ops.topk: expected `k` to be an integer, got float
hpc_ops.topk: expected `k` to be an integer, got bool""",
    )
