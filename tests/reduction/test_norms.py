import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from hypothesis import given
from hypothesis import strategies as st

import hpc_ops
from hpc_ops.profiling.accuracy import assert_accurate
from tests.contract import opinfo
from tests.contract.case import FLOATS, Call, Case, Make
from tests.contract.trial import Trial
from tests.reduction import norm_cases

NORMS = ["layer_norm", "rms_norm"]


def each_plan(function, *args):
    if not args[0].is_cuda:
        return [function(*args)]
    return [function(*args, algorithm=plan.name) for plan in hpc_ops.candidates(function, *args)]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", NORMS)
def test_opinfo_samples(name, dtype, device):
    # In fp64, RMSNorm's default eps would be another one.
    def exact_rms_norm(x, shape, weight=None, eps=None):
        return F.rms_norm(x, shape, weight, torch.finfo(torch.float32).eps if eps is None else eps)

    exact = exact_rms_norm if name == "rms_norm" else None
    opinfo.check_samples(
        f"nn.functional.{name}", getattr(hpc_ops, name), device, dtype, exact=exact
    )


@pytest.mark.slow
def test_opinfo_errors(device):
    opinfo.check_errors("nn.functional.rms_norm", hpc_ops.rms_norm, device)


@given(
    build=st.sampled_from([norm_cases.layer_norm, norm_cases.rms_norm, norm_cases.add_rms_norm]),
    rows=st.integers(8, 300),
    width=st.integers(8, 5000),
    dtype=st.sampled_from(FLOATS),
)
def test_any_shape(build, rows, width, dtype, device):
    Trial.of(build("drawn", rows, width), device, dtype).check()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_every_width_counts_each_element_once(dtype, device):
    """Rows of 1, 2 and 4 all become ones: a lost, doubled or neighbouring element would show."""
    widths = [*range(1, 300), *range(1015, 1035), *range(4085, 4101), 50257]
    scales = torch.tensor([[1], [2], [4]], device=device, dtype=dtype)
    results = [hpc_ops.rms_norm(scales.repeat(1, n), (n,), eps=0.0).flatten() for n in widths]
    assert (torch.cat(results) - 1).abs().max() <= 4 * torch.finfo(torch.float32).eps


@pytest.mark.parametrize("repeats", [1, 1024, 16384])
def test_variance_survives_a_large_mean(repeats, device):
    pattern = torch.arange(4.0, device=device).repeat(2, repeats)
    expected = F.layer_norm(pattern.double(), (4 * repeats,)).float()
    for result in each_plan(hpc_ops.layer_norm, 30000 + pattern, (4 * repeats,)):
        torch.testing.assert_close(result, expected)


def test_gradient_survives_a_large_mean(device):
    make = Make(device, torch.float32)
    x, grad = (make(5, 40000) + 30000).detach().requires_grad_(), make(5, 40000).detach()
    wide = x.detach().double().requires_grad_()
    (expected,) = torch.autograd.grad(F.layer_norm(wide, (40000,)), wide, grad.double())
    (result,) = torch.autograd.grad(hpc_ops.layer_norm(x, (40000,)), x, grad)
    torch.testing.assert_close(result, expected.float())


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [101, 333])
def test_wide_odd_rows_in_several_waves(rows, device):
    make = Make(device, torch.bfloat16)
    x, weight, bias = (make(*shape).detach() for shape in ((rows, 120001), (120001,), (120001,)))
    assert_accurate(
        hpc_ops.layer_norm(x, weight.shape, weight, bias),
        F.layer_norm(x, weight.shape, weight, bias),
        F.layer_norm(x.double(), weight.shape, weight.double(), bias.double()),
        "output",
    )


def test_squares_are_summed_in_fp32(device):
    x = torch.full((2, 4096), 20000, device=device, dtype=torch.float16)
    assert torch.equal(hpc_ops.rms_norm(x, (4096,)), torch.ones_like(x))


@pytest.mark.parametrize("width", [1, 64, 1001])
def test_constant_rows_give_the_bias(width, device):
    x, bias = torch.full((3, width), 7.3, device=device), torch.randn(width, device=device)
    torch.testing.assert_close(hpc_ops.layer_norm(x, (width,), None, bias), bias.expand_as(x))


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_bad_value_stays_in_its_row(name, value, device):
    x = torch.randn(5, 37, device=device, dtype=torch.bfloat16)
    x[1, -1] = x[3, 0] = value
    result = getattr(hpc_ops, name)(x.requires_grad_(), (37,))
    (gradient,) = torch.autograd.grad(result, x, torch.ones_like(x))
    for values in (result, gradient):
        assert values.isfinite().all(1).tolist() == [True, False, True, False, True]


@pytest.mark.parametrize("shape", [(0, 16), (3, 0)])
def test_empty_input(shape, device):
    make = Make(device, torch.float32)
    x, weight, bias = make(*shape), make(shape[1]), make(shape[1])
    result = hpc_ops.layer_norm(x, shape[1:], weight, bias)
    result.sum().backward()
    assert result.shape == x.grad.shape == shape
    assert not weight.grad.any()
    assert not bias.grad.any()


@pytest.mark.parametrize("used", [0, 1])
def test_either_output_of_the_fused_sum_may_go_unused(used, device):
    make = Make(device, torch.float32)
    case = Case(
        "one_output",
        None,
        lambda *args: hpc_ops.add_rms_norm(*args)[used],
        lambda *args: norm_cases.stock_add_rms_norm(*args)[used],
    )
    Trial(case, Call(make(6, 96), make(6, 96), make(96), 1e-6)).check()


def test_an_fp32_residual_stream_stays_fp32(device):
    make = Make(device, torch.float32)
    call = Call(make(6, 96, dtype=torch.bfloat16), make(6, 96), make(96), make(96))
    case = Case("mixed", None, hpc_ops.add_layer_norm, norm_cases.stock_add_layer_norm)
    assert [output.dtype for output in Trial(case, call).check().result] == [torch.float32] * 2


@pytest.mark.parametrize("name", NORMS)
def test_second_derivative(name, device):
    def penalty_gradients(function, x, weight):
        (first,) = torch.autograd.grad(
            function(x, (24,), weight, eps=1e-5).sin().sum(), x, create_graph=True
        )
        return torch.autograd.grad(first.square().sum(), (x, weight))

    make = Make(device, torch.float32)
    x, weight = make(4, 24), make(24)
    with hpc_ops.settings(strict=False):
        results = penalty_gradients(getattr(hpc_ops, name), x, weight)
    torch.testing.assert_close(results, penalty_gradients(getattr(F, name), x, weight))


@pytest.mark.gpu
@pytest.mark.parametrize("strict", [False, True])
def test_compiled_autocast_leaves_fp32_norms_to_the_compiler(strict, device):
    stream, update = torch.randn(2, 6, 96, device=device)
    torch.compiler.reset()
    compiled = torch.compile(hpc_ops.add_layer_norm, backend="eager", fullgraph=True)
    with hpc_ops.settings(strict=strict), hpc_ops.explain() as calls, torch.autocast(device):
        result, total = compiled(update.half(), stream)
    assert len(calls) == strict
    torch.testing.assert_close(result, F.layer_norm(total, (96,)))


@pytest.mark.gpu
def test_rows_beyond_32_bit_offsets(device):
    storage = torch.empty((1 << 31) + 256, device=device, dtype=torch.bfloat16)
    x = storage.as_strided((3, 256), (1 << 30, 1)).normal_().requires_grad_()
    dense = x.detach().contiguous().requires_grad_()
    results = [hpc_ops.layer_norm(tensor, (256,)) for tensor in (x, dense)]
    assert torch.equal(*results)
    assert torch.equal(*torch.autograd.grad(results, (x, dense), [dense.detach().cos()] * 2))


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements(device):
    row = torch.randn(1, 4096, device=device, dtype=torch.bfloat16)
    result = hpc_ops.rms_norm(row.expand((1 << 19) + 1, -1), (4096,))
    assert torch.equal(result[-1], result[0])
    torch.testing.assert_close(result[-1:], F.rms_norm(row, (4096,)))


def test_messages(device):
    x = torch.ones(2, 8, device=device)
    calls = [
        lambda: hpc_ops.layer_norm(x, (4,)),
        lambda: hpc_ops.layer_norm(x, 8),
        lambda: hpc_ops.layer_norm(x, (8,), x[0, :4]),
        lambda: hpc_ops.layer_norm(x, (8,), x[0].half()),
        lambda: hpc_ops.rms_norm(x, ()),
        lambda: hpc_ops.add_rms_norm(x, x[0]),
        lambda: torch.ops.hpc_ops.rms_norm(x, None, x[0], 1, 1e-5, None),
    ]
    errors = []
    for call in calls:
        with pytest.raises((RuntimeError, TypeError)) as caught:
            call()
        errors.append(caught.value)
    assert_expected_inline(
        "\n".join(map(str, errors)),
        """\
hpc_ops.layer_norm: expected `input` to end in the normalized dimensions [4], got [2, 8]
hpc_ops.layer_norm: expected `normalized_shape` to be a tuple of ints, got int
hpc_ops.layer_norm: expected `weight` to have shape [8], got [4]
hpc_ops.layer_norm: expected `weight` to have dtype torch.float32, got torch.float16
hpc_ops.rms_norm: expected `normalized_shape` to have at least one dimension, got []
hpc_ops.add_rms_norm: expected `residual` to have shape [2, 8], got [8]
hpc_ops.rms_norm: expected `bias` to be None, got a tensor""",
    )
