import math

import pytest
import torch

from hpc_ops.profiling.accuracy import assert_accurate, upcast


@pytest.fixture
def exact():
    return torch.randn(4096, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.complex64])
def test_one_rounding_passes_and_one_wrong_element_fails(exact, dtype):
    exact = exact * (1 + 1j) if dtype.is_complex else exact
    stock = exact.to(dtype)
    assert_accurate(stock, stock, exact)
    wrong = stock.clone()
    wrong[7] += 32 * torch.finfo(dtype).eps
    with pytest.raises(AssertionError, match="largest error"):
        assert_accurate(wrong, stock, exact)


def test_a_small_error_everywhere_fails_on_rms(exact):
    exact[0] = 30
    with pytest.raises(AssertionError, match="RMS error"):
        assert_accurate((exact + 0.1).bfloat16(), exact.bfloat16(), exact)


def test_the_allowance_follows_stock(exact):
    stock = (exact + 0.01).float()
    assert_accurate((exact + 0.019).float(), stock, exact)
    with pytest.raises(AssertionError, match=r"at most 0\.02"):
        assert_accurate((exact + 0.021).float(), stock, exact)


@pytest.mark.parametrize(
    ("got", "expected"),
    [(math.nan, 1.0), (1.0, math.nan), (math.inf, -math.inf), (math.nan, math.inf)],
)
def test_special_values_must_match(got, expected):
    stock = torch.tensor([2.0, expected])
    assert_accurate(stock, stock, stock.double())
    with pytest.raises(AssertionError, match=r"NaN or inf .* at \[1\]"):
        assert_accurate(torch.tensor([2.0, got]), stock, stock.double())


def test_an_overflow_of_stock_alone_need_not_be_copied():
    exact, stock = torch.tensor([3.0]).double(), torch.tensor([math.inf])
    assert_accurate(exact.float(), stock, exact)
    with pytest.raises(AssertionError, match="largest error"):
        assert_accurate(torch.tensor([4.0]), stock, exact)


@pytest.mark.parametrize(
    ("actual", "message"),
    [
        ([torch.tensor([1, 3]), None], r"out\[0\]: values differ"),
        ([torch.tensor([1, 2]).int(), None], "expected torch.int64 .2., got torch.int32"),
        ([None, None], "expected Tensor, got NoneType"),
        ([torch.tensor([1, 2])], "expected 2 values, got 1"),
    ],
)
def test_sequences_and_integers(actual, message):
    stock = [torch.tensor([1, 2]), None]
    assert_accurate(stock, stock, stock)
    with pytest.raises(AssertionError, match=message):
        assert_accurate(actual, stock, stock, "out")


def test_upcast_makes_a_leaf_and_leaves_the_rest():
    high = upcast(torch.ones(2, requires_grad=True) * 2)
    assert (high.dtype, high.is_leaf, high.requires_grad) == (torch.float64, True, True)
    index = torch.arange(2)
    assert upcast(index) is index
