from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import hpc_ops
from hpc_ops.profiling.accuracy import assert_accurate, upcast
from hpc_ops.runtime.activations import ACTIVATIONS
from tests.channel_norm import cases
from tests.channel_norm.cases import batch_norm_call, group_norm_call, image
from tests.contract.case import FLOATS, HALVES, Call, Make
from tests.contract.trial import Trial

in_both_formats = pytest.mark.parametrize("last", [False, True], ids=["first", "last"])
by_each_algorithm = pytest.mark.parametrize("algorithm", hpc_ops.algorithms(hpc_ops.batch_norm))


def _check(case, device, dtype, **options):
    return Trial.of(case, device, dtype).check(partial(case.ours, **options))


def _both_norms(values, last, algorithm):
    """Each norm's result for one channel of eight that all hold these values."""
    x = values.expand(1, 8, 1, -1)
    x = x.contiguous(memory_format=torch.channels_last if last else torch.contiguous_format)
    yield hpc_ops.batch_norm(x, None, None, training=True, algorithm=algorithm)[0, 3, 0]
    yield hpc_ops.group_norm(x, 2, algorithm=algorithm)[0, 3, 0]


@given(
    shape=st.tuples(st.integers(2, 9), st.integers(1, 70), st.integers(2, 19), st.integers(4, 19)),
    groups=st.sampled_from([None, None, 1, 2, 3]),
    last=st.booleans(),
    residual=st.booleans(),
    dtype=st.sampled_from(HALVES),
    algorithm=st.sampled_from([None, "split"]),
)
def test_any_shape(shape, groups, last, residual, dtype, algorithm, device):
    if groups is None:
        case = cases.batch_norm("", batch_norm_call(shape, last, residual=residual))
    else:
        shape = (shape[0], shape[1] * groups, *shape[2:])
        case = cases.group_norm("", group_norm_call(shape, groups, last, residual))
    _check(case, device, dtype, algorithm=algorithm)


@in_both_formats
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(activation, dtype, last, device):
    inputs = group_norm_call((4, 48, 6, 12), 4, last, residual=True, activation=activation)
    _check(cases.group_norm("", inputs), device, dtype)


@in_both_formats
@by_each_algorithm
@pytest.mark.parametrize("repeats", [1, 1000])
def test_a_large_mean_leaves_the_variance_right(repeats, algorithm, last, device):
    values = (30000 + torch.arange(4.0, device=device)).repeat(repeats)
    expected = torch.tensor([-1.3416, -0.4472, 0.4472, 1.3416], device=device).repeat(repeats)
    # The mean itself is an fp32 number, of which these are 2^-9 apart.
    for out in _both_norms(values, last, algorithm):
        torch.testing.assert_close(out, expected, atol=2**-8, rtol=0)


@in_both_formats
@by_each_algorithm
def test_an_outlier_in_first_place(algorithm, last, device):
    values = torch.randn(20000, device=device)
    values[0] = 1e4
    exact = F.layer_norm(values.double(), values.shape).float()
    for out in _both_norms(values, last, algorithm):
        torch.testing.assert_close(out, exact)


@in_both_formats
@by_each_algorithm
def test_sums_do_not_overflow_fp16(algorithm, last, device):
    signs = torch.tensor([1, -1], dtype=torch.float16, device=device).repeat(2048)
    for out in _both_norms(20000 * signs, last, algorithm):
        assert torch.equal(out, signs)


@pytest.mark.gpu
@in_both_formats
@by_each_algorithm
def test_a_constant_channel_becomes_exactly_zero(algorithm, last, device):
    for out in _both_norms(torch.full((1001,), 1234.567, device=device), last, algorithm):
        assert not out.any()


@in_both_formats
@by_each_algorithm
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_bad_value_spoils_its_own_group_alone(poison, algorithm, last, device):
    x = image(Make(device, torch.bfloat16), (3, 9, 3, 5), last).detach()
    x[1, 4, 0, 0] = x[1, 4, -1, -1] = poison
    spoiled = torch.zeros(2, *x.shape, dtype=torch.bool, device=device)
    spoiled[0, :, 4] = spoiled[1, 1, 3:6] = True
    outs = (
        hpc_ops.batch_norm(x.requires_grad_(), None, None, training=True, algorithm=algorithm),
        hpc_ops.group_norm(x, 3, algorithm=algorithm),
    )
    for out, expected in zip(outs, spoiled, strict=True):
        assert torch.equal(out.isnan(), expected)
        assert torch.equal(torch.autograd.grad(out, x, torch.ones_like(x))[0].isnan(), expected)


@in_both_formats
@pytest.mark.parametrize("training", [True, False])
def test_gradient_and_residual_in_the_other_format(training, last, device):
    shape, make = (4, 40, 6, 7), Make(device, torch.bfloat16)
    call = batch_norm_call(shape, last, training, activation="silu")(make)
    call.kwargs["residual"] = image(make, shape, not last)
    call = call.map(lambda tensor: tensor.detach().requires_grad_(tensor.requires_grad))
    upstream = {0: image(make, shape, not last).detach()}
    Trial(cases.batch_norm("", None), call, upstream).check()


@pytest.mark.parametrize("shape", [(2, 8, 3, 5), (2, 8, 3, 5, 2)])
def test_channels_stay_last(shape, device):
    x = image(Make(device, torch.float32), shape, last=True)
    assert hpc_ops.group_norm(x, 2).stride() == F.group_norm(x, 2).stride()
    assert hpc_ops.group_norm(x, 2, activation="relu").stride() == x.stride()
    assert hpc_ops.batch_norm(x, None, None, training=True).stride() == x.stride()
    assert hpc_ops.group_norm(x[:, :4], 2, activation="relu").stride(1) == 1


@pytest.mark.parametrize(
    "residual", [lambda make: make(16, 1, 1), lambda make: make(3, 16, 4, 5, dtype=torch.float32)]
)
def test_a_residual_of_another_shape_or_dtype(residual, device):
    def inputs(make):
        return Call(make(3, 16, 4, 5), 2, residual=residual(make), activation="sigmoid")

    _check(cases.group_norm("", inputs), device, torch.bfloat16)


def test_group_norm_takes_fp32_parameters_beside_a_16_bit_input(device):
    def stock(x, *args):
        return F.group_norm(x.to(args[1].dtype), *args).to(x.dtype)

    def inputs(make):
        return Call(make(3, 32, 4, 5), 2, *(make(32, dtype=torch.float32) for _ in range(2)))

    _check(cases.Case("", inputs, hpc_ops.group_norm, stock), device, torch.bfloat16)


@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 4, 0)])
def test_empty_inputs(shape, device):
    x = torch.empty(shape, device=device, requires_grad=True)
    mean, var, weight = torch.ones(3, 4, device=device).unbind()
    weight = weight.clone().requires_grad_()
    for out in (
        hpc_ops.batch_norm(x, mean, var, weight, None, True),
        hpc_ops.group_norm(x, 2, weight),
    ):
        assert out.shape == shape
        assert not torch.autograd.grad(out.sum(), weight)[0].any()
    assert mean.tolist() == var.tolist() == [1] * 4


def test_the_gradient_of_a_pair_cancels_to_a_few_roundings(device):
    x, grad = torch.randn(2, 2, 256, device=device).bfloat16().float()
    ours, exact = (
        torch.autograd.grad(norm(leaf, None, None, training=True), leaf, grad.to(leaf.dtype))[0]
        for norm, leaf in ((hpc_ops.batch_norm, x.requires_grad_()), (F.batch_norm, upcast(x)))
    )
    terms = grad.abs().amax(0) * (x.var(0, correction=0) + 1e-5).rsqrt()
    assert ((ours - exact).abs() <= 4 * torch.finfo(torch.float32).eps * terms).all()


def test_a_transposed_sequence_has_the_strides_that_torch_gives_it_on_a_gpu(device):
    for dtype, vectors in [(half, half) for half in HALVES] + [(f, torch.float32) for f in FLOATS]:
        x = torch.randn(4, 9, 8, device=device, dtype=dtype).transpose(1, 2)
        args = x, None, None, *torch.ones(2, 8, device=device, dtype=vectors), True
        contiguous = vectors == torch.float32 and dtype != torch.bfloat16
        assert hpc_ops.batch_norm(*args).is_contiguous() == contiguous
        assert device == "cpu" or F.batch_norm(*args).is_contiguous() == contiguous


def test_evaluation_is_differentiated_with_the_statistics_it_used(device):
    x = torch.randn(5, 3, device=device, requires_grad=True)
    mean, var = torch.zeros(3, device=device), torch.full((3,), 4.0, device=device)
    out = hpc_ops.batch_norm(x, mean, var, eps=1e-30)
    hpc_ops.batch_norm(x, mean, var, training=True)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), x)[0], torch.full_like(x, 0.5))


@pytest.mark.parametrize(
    "case",
    [
        cases.batch_norm("", batch_norm_call((6, 32, 5), residual=True, activation="silu")),
        cases.batch_norm("", batch_norm_call((6, 32, 5), training=False, activation="gelu")),
        cases.group_norm("", group_norm_call((6, 32, 5), 2, activation="sigmoid")),
    ],
    ids=["training", "eval", "groups"],
)
def test_double_backward(case, device):
    def second_derivatives(function, call):
        leaves = [tensor for tensor in call.tensors().values() if tensor.requires_grad]
        out = function(*call.args, **call.kwargs)
        (first,) = torch.autograd.grad(out.square().sum(), call.args[0], create_graph=True)
        return torch.autograd.grad(first.square().sum(), leaves)

    calls = [case.inputs(Make(device, torch.bfloat16)) for _ in range(3)]
    with hpc_ops.settings(strict=False):
        ours = second_derivatives(case.ours, calls[0])
    exact = second_derivatives(case.stock, calls[2].map(upcast))
    assert_accurate(ours, second_derivatives(case.stock, calls[1]), exact)


@pytest.mark.gpu
@in_both_formats
@by_each_algorithm
def test_more_samples_than_a_grid_has_rows(algorithm, last, device):
    case = cases.group_norm("", group_norm_call((65537, 4, 2, 3), 2, last))
    _check(case, device, torch.bfloat16, algorithm=algorithm)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2**16 + 1, 8, 4097), (2**22 + 1, 512)], ids=["runs", "columns"])
def test_offsets_past_32_bits(shape, device):
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB")
    x = torch.zeros(shape, dtype=torch.bfloat16, device=device)
    x[-1] = 1
    out = hpc_ops.batch_norm(x, None, None, training=True)
    share = 1 / shape[0]
    for row, value in ((0, 0), (-1, 1)):
        expected = (value - share) / (share * (1 - share) + 1e-5) ** 0.5
        torch.testing.assert_close(
            out[row], torch.full_like(out[row], expected), atol=0, rtol=2**-7
        )
    del x, out
    torch.cuda.empty_cache()
