"""Each sampler against its distribution function, at a false-alarm rate of about one in 10^6."""

import math

import pytest
import torch

import hpc_ops
from hpc_ops import random
from tests.contract import FLOATS


@pytest.fixture
def count(device):
    return 1 << 22 if device == "cuda" else 1 << 15


def assert_follows(samples, cdf_below, cdf_above):
    """Kolmogorov's test. A value stands for the probabilities between its two bounds."""
    values, counts = samples.double().unique(return_counts=True)
    through = counts.cumsum(0) / samples.numel()
    before = through - counts / samples.numel()
    gap = torch.maximum((through - cdf_above(values)).abs(), (before - cdf_below(values)).abs())
    assert gap.max() < 2.7 / math.sqrt(samples.numel())


def assert_rounds_from(samples, cdf):
    def halfway_to(end):
        def bound(values):
            near = values.to(samples.dtype)
            return cdf((values + near.nextafter(torch.full_like(near, end)).double()) / 2)

        return bound

    assert_follows(samples, halfway_to(-math.inf), halfway_to(math.inf))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_normal(device, dtype, count):
    x = random.normal_(torch.empty(count, device=device, dtype=dtype), -1.5, 3)
    assert_rounds_from(x, lambda v: torch.special.ndtr((v + 1.5) / 3))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_log_normal(device, dtype, count):
    x = random.log_normal_(torch.empty(count, device=device, dtype=dtype), 0.5, 0.7)
    assert_rounds_from(x, lambda v: torch.special.ndtr((v.log() - 0.5) / 0.7))


def test_uniform(device, count):
    x = random.uniform_(torch.empty(count, device=device), -2, 5)
    assert_rounds_from(x, lambda v: (v + 2) / 7)


@pytest.mark.parametrize(("dtype", "steps"), [(torch.bfloat16, 128), (torch.float16, 1024)])
def test_uniform_gives_each_value_below_the_open_end_an_equal_share(device, dtype, steps, count):
    x = random.uniform_(torch.empty(count, device=device, dtype=dtype), 1, 2)
    assert x.min() == 1
    assert x.max() < 2
    assert_follows(x, lambda v: v - 1, lambda v: v - 1 + 1 / steps)


@pytest.mark.parametrize("rate", [1e-4, 0.3, 4, 9.99, 10, 10.5, 37.2, 1000, 1e5, 4e6])
def test_poisson(device, rate, count):
    rates = torch.full((count,), rate, device=device, dtype=torch.float32)
    exact = rates[0].double()
    assert_follows(
        random.poisson(rates),
        lambda k: torch.special.gammaincc(k, exact),
        lambda k: torch.special.gammaincc(k + 1, exact),
    )


def test_normal_tails(device, count):
    x = random.normal_(torch.empty(8 * count, device=device))
    for sigmas in (3, 4):
        expected = x.numel() * math.erfc(sigmas / math.sqrt(2))
        assert abs((x.abs() > sigmas).sum() - expected) < 5 * math.sqrt(expected)


@pytest.mark.parametrize(
    "sample",
    [random.uniform_, random.normal_, lambda x: random.poisson(x * 30), hpc_ops.dropout],
    ids=["uniform", "normal", "poisson", "dropout"],
)
def test_no_correlation_at_any_lag_or_between_calls(device, sample, count):
    x = torch.cat([sample(torch.ones(count, device=device)) for _ in range(2)]).double()
    spectrum = torch.fft.rfft((x - x.mean()) / x.std())
    correlations = torch.fft.irfft(spectrum.abs().square())[1 : count + 1] / x.numel()
    assert correlations.abs().max() < 7.5 / math.sqrt(x.numel())


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["uniform_", "normal_", "log_normal_"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_kernel_matches_its_formula_in_stock_torch(device, name, dtype):
    def sample(where):
        x = torch.empty(33, 62, dtype=dtype, device=where).T[1:]
        getattr(torch.ops.hpc_ops, name)(x, None, None, 11, 8, 0.25, 0.75)
        return x.cpu()

    # The special function unit's sine and logarithm have absolute errors, of about 2^-21.
    torch.testing.assert_close(
        sample(device), sample("cpu"), atol=1e-4, rtol=torch.finfo(dtype).eps
    )
