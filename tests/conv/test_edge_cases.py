"""Inputs that have broken other convolutions, mostly without a sign."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import hpc_ops
from tests.contract import FLOATS, Make
from tests.conv.layers import channels_last
from tests.gemm.cases import whole


@pytest.fixture
def make(device):
    return Make(device, torch.bfloat16)


def _by_each_algorithm(*args, **kwargs):
    """conv2d with each of our algorithms that takes the call: each has its own index arithmetic."""
    plans = hpc_ops.candidates(hpc_ops.conv2d, *args, **kwargs) if args[0].is_cuda else ()
    names = dict.fromkeys(p.algorithm for p in plans if not (p.vendor or p.on_request))
    return [partial(hpc_ops.conv2d, algorithm=name) for name in names or [None]]


def _with_gradients(convolve, x, weight, **window):
    """Of a sum, whose incoming gradient has strides of zero."""
    leaves = x.detach().requires_grad_(), weight.detach().requires_grad_()
    out = convolve(*leaves, **window)
    return out, *torch.autograd.grad(out.sum(), leaves)


def _assert_exact(x, weight, **window):
    """For whole numbers, whose sums are exact in fp32."""
    exact = _with_gradients(F.conv2d, x.double().cpu(), weight.double().cpu(), **window)
    for convolve in _by_each_algorithm(x, weight, **window):
        for ours, right in zip(_with_gradients(convolve, x, weight, **window), exact, strict=True):
            assert torch.equal(ours.cpu(), right.to(x.dtype)), convolve


@pytest.mark.parametrize("order", [torch.Tensor.contiguous, channels_last])
def test_height_and_width_are_not_swapped(order, make):
    x, weight = order(whole(make, 2, 8, 9, 13)), whole(make, 16, 8, 2, 5)
    _assert_exact(x, weight, padding="same", dilation=(3, 2))


def test_padding_wider_than_the_kernel_and_a_stride_wider_than_the_image(make):
    _assert_exact(whole(make, 2, 8, 3, 4), whole(make, 8, 8, 2, 1), padding=(5, 3), stride=(1, 6))


@pytest.mark.parametrize("activation", [None, "gelu"])
def test_an_empty_batch_gives_zero_parameter_gradients(activation, make):
    x, weight, bias = make(0, 4, 5, 6), make(8, 4, 3, 3), make(8)
    out = hpc_ops.conv2d(x, weight, bias, activation=activation)
    assert out.shape == (0, 8, 3, 4)
    out.sum().backward()
    assert x.grad.shape == x.shape
    assert not weight.grad.any() and not bias.grad.any()


def test_no_channels_give_what_torch_gives(make):
    x, weight = make(2, 0, 5, 6), make(8, 0, 3, 3)
    with hpc_ops.settings(strict=False):
        assert hpc_ops.conv2d(x, weight).shape == F.conv2d(x, weight).shape


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (64, 1), (32, 8), (32, 32)])
def test_nan_and_inf_reach_only_the_windows_that_hold_them(channels, groups, dtype, device):
    make = Make(device, dtype)
    x = channels_last(whole(make, 2, channels, 12, 20))
    weight = whole(make, 32, channels // groups, 3, 3).abs() + 1
    x[0, 0, 5, 0], x[1, -1, 11, 9] = torch.nan, torch.inf
    window = {"padding": 1, "groups": groups}
    expected = F.conv2d(x.double().cpu(), weight.double().cpu(), **window).to(x)
    for convolve in _by_each_algorithm(x, weight, **window):
        out = convolve(x, weight, **window)
        torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True, msg=str(convolve))


def test_no_causal_output_sees_a_later_input(make):
    x, weight = whole(make, 2, 8, 40), whole(make, 8, 1, 4)
    expected = F.conv1d(x, weight, padding=3, groups=8)[..., :25]
    x[..., 25:] = torch.nan
    assert torch.equal(hpc_ops.conv1d(x, weight, padding="causal", groups=8)[..., :25], expected)


@pytest.mark.gpu
def test_a_weight_gradient_is_summed_in_fp32(device):
    # The first images alone take the sum past the largest fp16.
    x = torch.full((9, 8, 32, 32), 200.0, device=device, dtype=torch.float16)
    x[4:8], x[8] = -200, 1
    weight = x.new_ones(8, 8, 1, 1)
    for convolve in _by_each_algorithm(x, weight):
        assert torch.equal(_with_gradients(convolve, x, weight)[2], weight * 1024)


def test_backward_twice_leaves_the_incoming_gradient_alone(make):
    x, weight, skip = make(2, 8, 5, 5), make(8, 8, 1, 1), make(2, 8, 5, 5)
    grad = whole(make, 2, 8, 5, 5)
    before = grad.clone()
    out = hpc_ops.conv2d(x, weight, activation="silu") + 2 * skip
    for passes in (1, 2):
        out.backward(grad, retain_graph=True)
        assert torch.equal(grad, before)
        assert torch.equal(skip.grad, 2 * passes * before)


def test_the_result_may_be_written_in_place(make):
    x, weight = whole(make, 2, 4, 9).requires_grad_(), whole(make, 8, 4, 3)
    ours, stock = (f(x, weight).relu_().sum() for f in (hpc_ops.conv1d, F.conv1d))
    assert torch.equal(*(torch.autograd.grad(loss, x)[0] for loss in (ours, stock)))


def test_a_frozen_weight_does_not_keep_the_input(make):
    saved, x, weight = [], make(2, 4, 5, 6), make(8, 4, 3, 3).detach()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape), lambda t: t):
        hpc_ops.conv2d(x, weight)
    assert saved == [weight.shape]


def test_autocast_keeps_an_fp32_residual_stream(device):
    make = Make(device, torch.float32)
    x, weight, skip = whole(make, 2, 4, 5, 6), whole(make, 8, 4, 1, 1), make(2, 8, 5, 6)
    with torch.autocast(device, torch.bfloat16):
        out = hpc_ops.conv2d(x, weight, residual=skip)
    assert out.dtype == torch.float32
    assert torch.equal(out, F.conv2d(x, weight) + skip)


@pytest.mark.gpu
def test_fp32_follows_the_switch_of_cudnn(device, monkeypatch):
    x = channels_last(torch.full((2, 64, 8, 8), 1 + 2**-13, device=device))
    weight = channels_last(x.new_ones(64, 64, 1, 1))
    for allowed, expected in ((True, 64), (False, 64 + 2**-7)):
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allowed)
        for algorithm in ("implicit", "pointwise"):
            assert hpc_ops.conv2d(x, weight, algorithm=algorithm).unique().tolist() == [expected]


@pytest.mark.gpu
def test_more_images_or_groups_than_a_grid_dimension_holds(make):
    _assert_exact(whole(make, 65537, 2, 2, 2), whole(make, 2, 2, 1, 2))
    x, weight = whole(make, 1, 65537, 3, 3), whole(make, 65537, 1, 3, 3)
    expected = (x.float() * weight.float().transpose(0, 1)).sum((2, 3), keepdim=True).to(x)
    for convolve in _by_each_algorithm(x, weight, groups=65537):
        assert torch.equal(convolve(x, weight, groups=65537), expected)


@pytest.mark.gpu
def test_images_more_than_2_to_the_31_elements_apart(make):
    buffer = torch.empty(2**31 + 512, device=make.device, dtype=make.dtype)
    x = buffer.as_strided((3, 8, 8, 8), (2**30, 1, 64, 8)).copy_(whole(make, 3, 8, 8, 8))
    _assert_exact(x, whole(make, 8, 8, 3, 3))
    _assert_exact(x, whole(make, 8, 1, 3, 3), groups=8)


@pytest.mark.gpu
@pytest.mark.parametrize("groups", [1, 64])
def test_an_input_of_more_than_2_to_the_31_elements(groups, make):
    last, weight = channels_last(whole(make, 1, 64, 64, 64)), whole(make, 64, 64 // groups, 3, 3)
    x = last.new_zeros(2**13 + 1, 64, 64, 64).permute(0, 3, 1, 2)
    x[-1:] = last
    window = {"stride": 8, "groups": groups}
    out, _, weight_grad = _with_gradients(F.conv2d, last.double(), weight.double(), **window)
    weight.requires_grad_()
    for convolve in _by_each_algorithm(x, weight, **window):
        ours = convolve(x, weight, **window)
        assert torch.equal(ours[-1:], out.to(x))
        assert torch.equal(torch.autograd.grad(ours.sum(), weight)[0], weight_grad.to(x))
    del x
    torch.cuda.empty_cache()


def _split_sum(make, batch):
    x, grad = (channels_last(make(batch, 16, 40, 40)).detach() for _ in range(2))
    window = [1, 1], [1] * 4, [1, 1], 1
    arguments = grad, x, None, x.shape, [16, 16, 3, 3], *window, True, True, True, None
    return lambda: torch.ops.hpc_ops.conv2d_backward(*arguments)[1]


@pytest.mark.gpu
def test_a_captured_weight_gradient_survives_a_larger_one(make):
    small, large = _split_sum(make, 16), _split_sum(make, 128)
    expected, graph = small(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = small()
    large()
    graph.replay()
    assert torch.equal(out, expected)


@pytest.mark.gpu
def test_weight_gradients_on_two_streams_at_once(make):
    sums = [_split_sum(make, 16) for _ in range(2)]
    expected, results = [each() for each in sums], []
    torch.cuda.synchronize()
    for each in sums:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(5_000_000)
            results.append([each() for _ in range(10)])
    torch.cuda.synchronize()
    for outs, right in zip(results, expected, strict=True):
        assert all(torch.equal(out, right) for out in outs)


def test_a_call_from_a_new_thread(make):
    x, weight = whole(make, 2, 8, 5, 6), whole(make, 8, 8, 3, 3)
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(hpc_ops.conv2d, x, weight).result(), F.conv2d(x, weight))


@pytest.mark.gpu
def test_tensors_on_different_devices_are_refused(make):
    with hpc_ops.settings(strict=False), pytest.raises(RuntimeError):
        hpc_ops.conv2d(make(2, 8, 5, 6), make(8, 8, 3, 3).cpu())
