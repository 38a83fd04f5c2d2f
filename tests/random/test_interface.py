"""Arguments, errors, autograd and compilation."""

import math

import pytest
import torch
from expecttest import assert_expected_inline

import hpc_ops
from hpc_ops import random
from tests.contract import FLOATS
from tests.contract.opinfo import check_errors, check_samples

FILLERS = [random.uniform_, random.normal_, random.log_normal_]


def refusal(function, *args, **kwargs):
    with pytest.raises(RuntimeError) as caught:
        function(*args, **kwargs)
    return str(caught.value)


def test_messages(device):
    x = torch.empty(4, device=device, dtype=torch.float16)
    messages = [
        refusal(random.uniform_, x, 2, 1),
        refusal(random.uniform_, x, -6e4, 6e4),
        refusal(random.normal_, x, 0, -1),
        refusal(random.log_normal_, x, 0, 0),
        refusal(random.normal_, x.expand(2, 4)),
        refusal(random.bits_, x.cpu()),
    ]
    assert_expected_inline(
        "\n".join(messages),
        """\
hpc_ops.random.uniform_: expected `to` to be finite and no less than a finite `from`, which is 2.0, got 1.0
hpc_ops.random.uniform_: expected `to - from` to be within the range of torch.float16, got 120000.0
hpc_ops.random.normal_: expected `std` to be at least 0, got -1.0
hpc_ops.random.log_normal_: expected `std` to be above 0, got 0.0
hpc_ops.random.normal_: expected `input` to have a place in memory for each element (clone it first), got strides [0, 1]
hpc_ops.random.bits_: expected `input` to have an integer dtype, got torch.float16""",
    )


@pytest.mark.gpu
def test_generator_of_another_device_is_refused(device):
    message = refusal(random.normal_, torch.empty(4, device=device), generator=torch.Generator())
    assert "expected `generator` to be a cuda one, got cpu" in message


def test_uniform_takes_torchs_keywords(device):
    x = random.uniform_(torch.empty(1000, device=device), **{"from": 5, "to": 6})
    assert 5 <= x.min() < 5.1 < 5.9 < x.max() < 6
    with pytest.raises(TypeError, match="'low'"):
        random.uniform_(x, low=5)


def test_degenerate_parameters(device):
    x = torch.empty(100, device=device)
    assert random.uniform_(x, 3, 3).eq(3).all()
    assert random.normal_(x, 4, 0).eq(4).all()
    assert random.poisson(x.zero_()).eq(0).all()
    assert random.normal_(x[:0]).shape == (0,)


@pytest.mark.gpu
def test_poisson_marks_rates_that_have_no_count(device):
    rates = torch.tensor([-1, math.nan, math.inf, 1e30], device=device)
    expected = torch.tensor([math.nan, math.nan, math.inf, 1e30], device=device)
    torch.testing.assert_close(random.poisson(rates), expected, equal_nan=True)


@pytest.mark.parametrize("fill", FILLERS)
def test_parameters_are_initialised_only_without_grad(device, fill):
    weight = torch.zeros(50, device=device, requires_grad=True)
    with pytest.raises(RuntimeError, match="leaf"):
        fill(weight)
    with torch.no_grad():
        assert fill(weight) is weight
    assert weight.all()


@pytest.mark.parametrize("fill", FILLERS)
def test_overwritten_values_have_no_gradient(device, fill):
    x = torch.ones(6, device=device, requires_grad=True)
    y = 2 * x
    fill(y[2:])
    y.sum().backward()
    assert x.grad.tolist() == [2, 2, 0, 0, 0, 0]


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint32, torch.int64], ids=str)
def test_bits_fill_every_integer_dtype(device, dtype):
    with hpc_ops.settings(strict=False):
        x = random.bits_(torch.zeros(1 << 14, device=device, dtype=dtype))
    assert len(x.view(torch.uint8)[dtype.itemsize - 1 :: dtype.itemsize].unique()) == 256


@pytest.mark.parametrize("fill", FILLERS)
def test_other_dtypes_take_torchs_stream(fill):
    torch.manual_seed(0)
    ours = fill(torch.empty(20, dtype=torch.float64), 1, 2)
    torch.manual_seed(0)
    assert torch.equal(ours, getattr(torch.empty_like(ours), fill.__name__)(1, 2))


@pytest.mark.slow
def test_compiled_calls_are_not_merged(device):
    @torch.compile(fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    def noise(x):
        return [x * random.normal_(torch.empty_like(x)) for _ in range(2)]

    x = torch.ones(64, device=device, requires_grad=True)
    assert len(torch.cat(noise(x) + noise(x)).unique()) > 250


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("name", "variant", "ours"),
    [
        ("uniform", "", random.uniform_),
        ("normal", "in_place", random.normal_),
        ("log_normal", "", random.log_normal_),
    ],
)
def test_opinfo(device, dtype, name, variant, ours):
    def is_filled(result, x, *parameters):
        assert result is x
        assert not x.isnan().any()

    def poisoned_first(x, *parameters):
        return ours(x.fill_(math.nan), *parameters)

    options = {"stock": None, "holds": is_filled, "mutates": [0]}
    check_samples(name, poisoned_first, device, dtype, variant=variant, **options)
    check_errors(name, ours, device, variant=variant)
