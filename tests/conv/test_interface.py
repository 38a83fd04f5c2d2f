"""Schemas, messages, memory formats, FLOP counts and second derivatives."""

import itertools
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from hypothesis import given
from hypothesis import strategies as st
from torch._prims_common import suggest_memory_format
from torch.utils.flop_counter import FlopCounterMode

import hpc_ops
from hpc_ops.conv.formats import suggests_channels_last
from hpc_ops.profiling.accuracy import assert_accurate, upcast
from tests.contract import Make
from tests.conv.layers import FORMULAS, channels_last


@pytest.fixture
def make(device):
    return Make(device, torch.float32)


def test_schemas():
    names = "conv2d", "conv2d_backward", "conv2d_epilogue_backward"
    assert_expected_inline(
        "\n".join(str(getattr(torch.ops.hpc_ops, name).default._schema) for name in names),
        """\
hpc_ops::conv2d(Tensor input, Tensor weight, Tensor? bias, Tensor? residual, SymInt[2] stride, SymInt[4] padding, SymInt[2] dilation, SymInt groups, str? activation, bool keep, str caller, str? algorithm) -> (Tensor, Tensor?)
hpc_ops::conv2d_backward(Tensor grad, Tensor? input, Tensor? weight, SymInt[4] input_size, SymInt[4] weight_size, SymInt[2] stride, SymInt[4] padding, SymInt[2] dilation, SymInt groups, bool channels_last, bool weight_channels_last, bool sums, str? algorithm) -> (Tensor?, Tensor?, Tensor?)
hpc_ops::conv2d_epilogue_backward(Tensor grad, Tensor? saved, str? activation, bool sums) -> (Tensor?, Tensor?)""",
    )


def test_mistakes_raise_what_torch_raises_and_name_the_argument(make):
    def complaint(dims, *args, **kwargs):
        with pytest.raises(Exception) as theirs:
            FORMULAS[dims](*args, **kwargs)
        with pytest.raises(theirs.type) as ours:
            getattr(hpc_ops, f"conv{dims}d")(*args, **kwargs)
        return f"{ours.typename}: {ours.value}"

    x, weight, line, taps = make(2, 4, 5, 6), make(6, 4, 3, 3), make(2, 4, 5), make(6, 4, 3)
    messages = [
        complaint(2, make(5, 6), weight),
        complaint(2, x, taps),
        complaint(2, x, None),
        complaint(2, x, weight.half()),
        complaint(2, x, weight, make(5)),
        complaint(2, x, weight, make(6).half()),
        complaint(2, x, weight, groups=2),
        complaint(2, x, weight[:, :1], groups=4),
        complaint(2, x, weight, groups=0),
        complaint(2, x, weight, stride=(1, 0)),
        complaint(2, x, weight, stride=(1, 1, 1)),
        complaint(2, x, weight, stride=1.0),
        complaint(2, x, weight, padding=(0, -1)),
        complaint(2, x, weight, padding="full"),
        complaint(2, x, weight, padding="same", stride=(1, 2)),
        complaint(2, x, weight, dilation=(3, 1)),
        complaint(2, x, weight, residual=make(2, 6, 5, 6)),
        complaint(1, x, taps),
        complaint(1, line, taps, dilation=3),
        complaint(1, line, taps, padding=-2),
        complaint(1, line, taps, padding="same", stride=2),
        complaint(1, line, taps, residual=make(2, 6, 5)),
    ]
    assert_expected_inline(
        "\n".join(messages),
        """\
RuntimeError: hpc_ops.conv2d: expected `input` to have 4 dimensions, or 3 without a batch, got shape [5, 6]
RuntimeError: hpc_ops.conv2d: expected `weight` to have 4 dimensions, got shape [6, 4, 3]
TypeError: hpc_ops.conv2d: expected `weight` to be a tensor, got NoneType
RuntimeError: hpc_ops.conv2d: expected `weight` to have dtype torch.float32, got torch.float16
RuntimeError: hpc_ops.conv2d: expected `bias` to have shape [6], got [5]
RuntimeError: hpc_ops.conv2d: expected `bias` to have dtype torch.float32, got torch.float16
RuntimeError: hpc_ops.conv2d: expected `input` to have 8 channels (2 x `weight`'s 4), got 4
RuntimeError: hpc_ops.conv2d: expected `weight` to have filters for each of 4 groups alike, got 6 filters
RuntimeError: hpc_ops.conv2d: expected `groups` to be positive, got 0
RuntimeError: hpc_ops.conv2d: expected `stride` to be positive, got [1, 0]
RuntimeError: hpc_ops.conv2d: expected `stride` to be one number or a list of 2, got [1, 1, 1]
TypeError: hpc_ops.conv2d: expected `stride` to hold whole numbers, got 1.0
RuntimeError: hpc_ops.conv2d: expected `padding` to be zero or more, got [0, -1]
RuntimeError: hpc_ops.conv2d: expected `padding` to be numbers, 'valid' or 'same', got 'full'
RuntimeError: hpc_ops.conv2d: expected `stride` to be 1 with padding='same', got [1, 2]
RuntimeError: hpc_ops.conv2d: expected `input` to be, with its padding, no smaller than the kernel's span of [7, 3], got [5, 6]
RuntimeError: hpc_ops.conv2d: expected `residual` to broadcast to [2, 6, 3, 4], got [2, 6, 5, 6]
RuntimeError: hpc_ops.conv1d: expected `input` to have 3 dimensions, or 2 without a batch, got shape [2, 4, 5, 6]
RuntimeError: hpc_ops.conv1d: expected `input` to be, with its padding, no smaller than the kernel's span of [7], got [5]
RuntimeError: hpc_ops.conv1d: expected `padding` to be zero or more, got [-2]
RuntimeError: hpc_ops.conv1d: expected `stride` to be 1 with padding='same', got [2]
RuntimeError: hpc_ops.conv1d: expected `residual` to broadcast to [2, 6, 3], got [2, 6, 5]""",
    )


def test_an_unknown_activation_or_algorithm_is_refused(make):
    x, weight = make(2, 4, 5, 6), make(6, 4, 3, 3)
    with pytest.raises(ValueError, match="conv2d: expected `activation` to be one of"):
        hpc_ops.conv2d(x, weight, activation="tanh")
    with pytest.raises(ValueError, match="conv2d: expected `algorithm` to be one of"):
        hpc_ops.conv2d(x, weight, algorithm="fft")


def test_sizes_may_be_spelled_as_torch_lets_them(make):
    x, weight = make(2, 4, 7, 8), make(6, 2, 3, 3)
    expected = hpc_ops.conv2d(x, weight, None, (2, 2), (1, 1), (1, 1), 2)
    spellings = ([2], torch.Size([1, 1]), np.int64(1), 2), (2, [1], [np.int32(1)] * 2, np.int64(2))
    for window in spellings:
        assert F.conv2d(x, weight, None, *window).shape == expected.shape
        assert torch.equal(hpc_ops.conv2d(x, weight, None, *window), expected)


@pytest.mark.parametrize("dims", [1, 2])
def test_an_input_without_a_batch(dims, make):
    convolve = partial(getattr(hpc_ops, f"conv{dims}d"), padding=1, activation="relu")
    x, weight, residual = make(4, *[5] * dims), make(6, 4, *[3] * dims), make(6, *[1] * dims)
    expected = convolve(x[None], weight, residual=residual.expand(1, 6, *[5] * dims))[0]
    assert torch.equal(convolve(x, weight, residual=residual), expected)


@given(st.permutations(range(4)), st.tuples(*[st.integers(1, 3)] * 4), st.integers(0, 3))
def test_a_format_is_read_from_strides_as_torch_reads_it(order, shape, stepped):
    for sizes in (shape, (1, *shape[1:]), (shape[0], 1, 1, shape[3])):
        for dims in (order, (0, 2, 3, 1)):
            dense = torch.empty_permuted(sizes, dims)
            for x in (dense, dense.movedim(stepped, 0)[::2].movedim(0, stepped)):
                expected = suggest_memory_format(x) == torch.channels_last
                assert suggests_channels_last(x.shape, x.stride()) == expected


def test_the_output_is_channels_last_if_either_factor_is(make):
    orders = torch.Tensor.contiguous, channels_last
    for x_order, weight_order in itertools.product(orders, orders):
        x, weight = x_order(make(2, 4, 5, 6)), weight_order(make(6, 4, 3, 3))
        assert hpc_ops.conv2d(x, weight).stride() == F.conv2d(x, weight).stride()


def test_gradients_come_in_the_formats_that_autograd_would_copy_them_into(make):
    x, weight = (channels_last(make(*shape)) for shape in ((2, 8, 5, 6), (16, 8, 3, 3)))
    grads = torch.autograd.grad(hpc_ops.conv2d(x, weight).sum(), (x, weight))
    assert [grad.stride() for grad in grads] == [x.stride(), weight.stride()]


def test_only_causal_padding_keeps_a_sequences_format(make):
    x, weight = make(2, 9, 8).mT, make(8, 1, 4)
    assert hpc_ops.conv1d(x, weight, groups=8).stride() == F.conv1d(x, weight, groups=8).stride()
    assert hpc_ops.conv1d(x, weight, padding="causal", groups=8).stride() == x.stride()
    stock = hpc_ops.conv1d(x.double().cpu(), weight.double().cpu(), padding="causal", groups=8)
    assert stock.stride() == x.stride()


@pytest.mark.slow
def test_a_dilated_depthwise_convolution_stays_channels_last_when_compiled(make):
    x, weight = channels_last(make(2, 8, 9, 13)), make(8, 1, 3, 3)
    convolve = partial(hpc_ops.conv2d, dilation=2, groups=8)
    eager, compiled = (
        f(x, weight) for f in (convolve, torch.compile(convolve, backend="aot_eager"))
    )
    assert eager.is_contiguous(memory_format=torch.channels_last)
    assert compiled.stride() == eager.stride()
    assert torch.equal(compiled, eager)


def test_flops_are_counted_as_for_torch(make):
    x, weight, counts = make(2, 4, 9, 8), make(6, 4, 3, 2), []
    for convolve in (hpc_ops.conv2d, F.conv2d):
        with FlopCounterMode(display=False) as counter:
            convolve(x, weight, stride=2).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("activation", [None, "relu", "silu"])
def test_a_gradient_penalty_is_differentiated(activation, device):
    make = Make(device, torch.float32)
    tensors = make(2, 4, 6, 7), make(6, 2, 2, 3) / 4, make(6)

    def penalty_gradients(convolve, *leaves):
        out = convolve(*leaves, padding="same", groups=2, activation=activation)
        grads = torch.autograd.grad(out.square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), leaves)

    with hpc_ops.settings(strict=False):
        ours = penalty_gradients(hpc_ops.conv2d, *tensors)
    stock, exact = (penalty_gradients(FORMULAS[2], *t) for t in (tensors, map(upcast, tensors)))
    assert_accurate(ours, stock, exact)


@pytest.mark.parametrize("trained", range(4))
def test_each_tensor_may_be_the_only_one_that_is_trained(trained, make):
    tensors = make(2, 4, 6, 7), make(6, 4, 3, 3), make(6), make(2, 6, 4, 5)
    tensors = [t if i == trained else t.detach() for i, t in enumerate(tensors)]

    def gradient(convolve, *given):
        out = convolve(*given[:3], residual=given[3])
        return torch.autograd.grad(out.square().sum(), given[trained])

    exact = gradient(FORMULAS[2], *map(upcast, tensors))
    assert_accurate(gradient(hpc_ops.conv2d, *tensors), gradient(FORMULAS[2], *tensors), exact)


@pytest.mark.slow
def test_a_program_exported_for_inference_can_be_trained(make):
    layer, x = hpc_ops.nn.Conv2d(4, 6, 3, activation="gelu", device=make.device), make(2, 4, 6, 7)
    with torch.no_grad():
        program = torch.export.export(layer, (x.detach(),)).module()
    assert torch.equal(*(torch.autograd.grad(f(x).sum(), x)[0] for f in (program, layer)))
