"""Inputs that have broken other GEMMs, mostly without a sign."""

import pytest
import torch
import torch.nn.functional as F

import hpc_ops
from hpc_ops.profiling.accuracy import assert_accurate
from tests.contract import FLOATS, Make
from tests.gemm.cases import whole

NAN = float("nan")


@pytest.fixture
def make(device):
    return Make(device, torch.bfloat16)


@pytest.fixture(params=FLOATS, ids=str)
def make_any(device, request):
    return Make(device, request.param)


def test_an_empty_sum_leaves_the_scaled_input(make):
    c = make(5, 8)
    out = hpc_ops.addmm(c, make(5, 0), make(0, 8), beta=3)
    assert torch.equal(out, 3 * c)
    assert torch.equal(torch.autograd.grad(out.sum(), c)[0], torch.full_like(c, 3))


def test_an_empty_sum_leaves_the_activated_bias(make):
    bias = make(8)
    out = hpc_ops.linear(make(5, 0), make(8, 0), bias, activation="gelu")
    assert torch.equal(out, F.gelu(bias).expand(5, 8))
    assert torch.equal(hpc_ops.matmul(make(2, 5, 0), make(2, 0, 8)), bias.new_zeros(2, 5, 8))


def test_batches_follow_the_same_degenerate_rules(make_any):
    make = make_any
    c, a, b = make(3, 5, 8), whole(make, 3, 5, 16), whole(make, 3, 16, 8)
    assert torch.equal(hpc_ops.baddbmm(c, a[..., :0], b[:, :0], beta=3), 3 * c)
    assert torch.equal(hpc_ops.baddbmm(c * NAN, a, b, beta=0), a @ b)
    assert torch.equal(hpc_ops.baddbmm(c, a * NAN, b, alpha=0), c)
    assert hpc_ops.bmm(a[:0], b[:0]).shape == (0, 5, 8)


def test_an_empty_sum_with_a_wider_output(make):
    c = make(5, 8, dtype=torch.float32)
    assert torch.equal(hpc_ops.addmm(c, make(5, 0), make(0, 8), torch.float32, beta=3), 3 * c)


def test_a_wider_output_is_not_rounded_on_the_way(make):
    a, b = make.tensor([[256, 1]]), make.tensor([[1], [1]])
    assert hpc_ops.mm(a, b, torch.float32).item() == 257


def test_beta_zero_ignores_nan_in_the_input(make):
    a, b = whole(make, 5, 16), whole(make, 16, 8)
    assert torch.equal(hpc_ops.addmm(a.new_full((5, 8), NAN), a, b, beta=0), a @ b)


def test_alpha_zero_ignores_nan_in_the_factors(make):
    c = make(5, 8)
    assert torch.equal(hpc_ops.addmm(c, c.new_full((5, 16), NAN), make(16, 8), alpha=0), c)


@pytest.mark.parametrize("activation", [None, "gelu"])
@pytest.mark.parametrize("rows", [(0,), (3, 0)])
def test_no_rows_give_zero_parameter_gradients(make, rows, activation):
    x, weight, bias = make(*rows, 16), make(8, 16), make(8)
    out = hpc_ops.linear(x, weight, bias, activation=activation)
    assert out.shape == (*rows, 8)
    out.sum().backward()
    assert x.grad.shape == x.shape
    assert torch.equal(weight.grad, torch.zeros_like(weight))
    assert torch.equal(bias.grad, torch.zeros_like(bias))


def test_no_columns_give_a_zero_input_gradient(make):
    x = make(5, 16)
    hpc_ops.linear(x, make(0, 16), make(0)).sum().backward()
    assert torch.equal(x.grad, torch.zeros_like(x))


def test_nan_and_inf_stay_in_their_own_rows(make_any):
    make = make_any
    x, weight = whole(make, 70, 72), whole(make, 40, 72)
    x[3, 71], x[69, 0] = NAN, float("inf")
    expected = (x.double() @ weight.double().T).to(x.dtype)
    torch.testing.assert_close(hpc_ops.linear(x, weight), expected, rtol=0, atol=0, equal_nan=True)


def test_fp16_sums_may_pass_the_largest_fp16_on_the_way(device):
    x = torch.tensor([[200.0] * 512 + [-200.0] * 512], device=device, dtype=torch.float16)
    ones = x.new_ones(8, 1024)
    assert torch.equal(hpc_ops.linear(x, ones, ones[:, 0]), x.new_ones(1, 8))


def test_a_scalar_addends_gradient_is_rounded_once(make):
    # The columns sum to 257 and -256, and bf16 rounds the first to 256.
    upstream = make.tensor([[256, -256], [1, 0]]).detach()
    a, b, scalar = make(2, 8), make(8, 2), make()
    for out in (hpc_ops.addmm(scalar, a, b), hpc_ops.linear(a, b.T, scalar)):
        assert torch.autograd.grad(out, scalar, upstream)[0] == 1


def test_operands_sliced_from_a_fused_projection(make):
    q, k, _ = whole(make, 2, 70, 3, 4, 24).permute(2, 0, 3, 1, 4)
    assert torch.equal(hpc_ops.matmul(q, k.mT), q @ k.mT)


def test_backward_twice_leaves_the_incoming_gradient_alone(make):
    x, weight, skip, grad = make(5, 16), make(8, 16), make(5, 8), whole(make, 5, 8)
    before = grad.clone()
    out = hpc_ops.linear(x, weight, activation="silu") + 2 * skip
    for passes in (1, 2):
        out.backward(grad, retain_graph=True)
        assert torch.equal(grad, before)
        assert torch.equal(skip.grad, 2 * passes * before)


def test_the_result_may_be_written_in_place(make):
    x, weight = whole(make, 2, 5, 16).requires_grad_(), whole(make, 8, 16)
    ours, stock = (f(x, weight).relu_().sum() for f in (hpc_ops.linear, F.linear))
    assert torch.equal(*(torch.autograd.grad(loss, x)[0] for loss in (ours, stock)))


def test_a_frozen_weight_does_not_keep_the_input(make):
    saved, x, weight = [], make(5, 16), make(8, 16).detach()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape), lambda t: t):
        hpc_ops.linear(x, weight)
    assert x.shape not in saved


def test_autocast_keeps_an_fp32_residual_stream(device):
    make = Make(device, torch.float32)
    x, weight, skip = whole(make, 5, 16), whole(make, 8, 16), make(5, 8)
    with torch.autocast(device, torch.bfloat16):
        out = hpc_ops.linear(x, weight, residual=skip)
    assert out.dtype == torch.float32
    assert torch.equal(out, x @ weight.T + skip)


def _on_each_algorithm(function, *args, **kwargs):
    """Each algorithm's first plan has its own index arithmetic."""
    if not args[0].is_cuda:
        yield function(*args, **kwargs)
        return
    plans = hpc_ops.candidates(function, *args, **kwargs)
    for name in dict.fromkeys(plan.algorithm for plan in plans if not plan.vendor):
        yield function(*args, **kwargs, algorithm=name)


def test_more_batches_than_a_grid_dimension_holds(make_any):
    a, b = whole(make_any, 65537, 2, 8), whole(make_any, 65537, 8, 8)
    for out in _on_each_algorithm(hpc_ops.bmm, a, b):
        assert torch.equal(out, (a.float() @ b.float()).to(a.dtype))


@pytest.mark.gpu
def test_rows_more_than_2_to_the_31_elements_apart(make):
    buffer = torch.empty(2**31 + 64, device=make.device, dtype=make.dtype)
    x = buffer.as_strided((3, 64), (2**30, 1)).copy_(whole(make, 3, 64))
    weight = whole(make, 64, 64)
    for out in _on_each_algorithm(hpc_ops.linear, x, weight, residual=x):
        assert torch.equal(out, F.linear(x.clone(), weight) + x)
    for out in _on_each_algorithm(hpc_ops.matmul, x.mT, weight[:3]):
        assert torch.equal(out, x.clone().mT @ weight[:3])


@pytest.mark.gpu
def test_an_output_of_more_than_2_to_the_31_elements(make):
    x, weight = whole(make, 2**16 + 3, 8), whole(make, 2**15, 8)
    out = hpc_ops.linear(x, weight)
    for rows in (slice(3), slice(2**15, 2**15 + 3), slice(-5, None)):
        assert torch.equal(out[rows], F.linear(x[rows], weight))
    del out
    torch.cuda.empty_cache()


def _split_product(make, m, k):
    x, weight = make(m, k).detach(), make(m, k).detach()
    plans = hpc_ops.candidates(hpc_ops.linear, x, weight)
    name = next(plan.name for plan in plans if plan.workspace_bytes)
    return lambda: hpc_ops.linear(x, weight, algorithm=name), x, weight


@pytest.mark.gpu
def test_a_captured_split_sum_survives_a_larger_one(make):
    (small, x, weight), (large, *_) = (
        _split_product(make, 64, 4096),
        _split_product(make, 640, 8192),
    )
    expected = small()
    assert_accurate(expected, F.linear(x, weight), F.linear(x.double(), weight.double()))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = small()
    large()
    graph.replay()
    assert torch.equal(out, expected)


@pytest.mark.gpu
def test_split_sums_on_two_streams_at_once(make):
    products = [_split_product(make, 128, 16384)[0] for _ in range(2)]
    expected = [product() for product in products]
    streams, results = [torch.cuda.Stream() for _ in products], []
    torch.cuda.synchronize()
    for stream, product in zip(streams, products, strict=True):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(5_000_000)
            results.append([product() for _ in range(10)])
    torch.cuda.synchronize()
    for outs, right in zip(results, expected, strict=True):
        assert all(torch.equal(out, right) for out in outs)
