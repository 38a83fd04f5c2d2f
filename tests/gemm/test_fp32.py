"""fp32 products are as accurate as cuBLAS's, by the default route and by every plan of ours."""

import math
from functools import partial

import pytest
import torch

import hpc_ops
from hpc_ops.profiling.accuracy import assert_accurate
from tests.contract.trial import noting

pytestmark = pytest.mark.gpu

LARGEST = torch.finfo(torch.float32).max
# (m, n, k), from those that the specialists take up to a long sum.
SIZES = (200, 136, 1), (200, 136, 24), (5, 136, 520), (72, 40, 263), (136, 264, 4096)


def normal(*shape):
    return torch.randn(shape, device="cuda")


def powers_of_two(reach, *shape):
    return torch.randint(-reach, reach + 1, shape, device="cuda").double().exp2().float()


def scaled(left, right):
    return lambda m, n, k: (normal(m, k) * left, normal(k, n) * right)


def oppositely_scaled(reach, m, n, k):
    scales = powers_of_two(reach, k)
    return normal(m, k) * scales, normal(k, n) / scales[:, None]


def near_the_largest(m, n, k):
    """All of these round to inf in bf16."""
    return normal(m, k).sign() * LARGEST * (1 - normal(m, k).abs() * 2**-12), normal(k, n) * 2**-20


DATA = {
    "normal": scaled(1, 1),
    "positive": lambda m, n, k: (normal(m, k).abs(), normal(k, n).abs()),
    "wide_range": lambda m, n, k: (
        normal(m, k) * powers_of_two(30, m, k),
        normal(k, n) * powers_of_two(30, k, n),
    ),
    "oppositely_scaled": partial(oppositely_scaled, 30),
    "oppositely_scaled_to_the_ends": partial(oppositely_scaled, 122),
    "near_the_largest": near_the_largest,
    "large_sums": scaled(2.0**60, 2.0**57),
    "tiny_times_large": scaled(2.0**-120, 2.0**100),
    "large_times_subnormal": scaled(2.0**100, 2.0**-140),
    "subnormal_sums": scaled(2.0**-68, 2.0**-68),
}


def results(a, b):
    """The product by the default route, and then by each plan of ours."""
    with hpc_ops.settings(strict=False):
        yield "the default", hpc_ops.matmul(a, b)
    for plan in hpc_ops.candidates(hpc_ops.matmul, a, b):
        if not plan.vendor:
            yield plan.name, hpc_ops.matmul(a, b, algorithm=plan.name)


def assert_all_accurate(a, b):
    stock, exact = a @ b, a.double() @ b.double()
    for name, result in results(a, b):
        with noting(f"{name} on {list(a.shape)} @ {list(b.shape)}"):
            assert_accurate(result, stock, exact)


def assert_all_exact(a, b):
    exact = (a.double() @ b.double()).float()
    for name, result in results(a, b):
        with noting(name):
            torch.testing.assert_close(result, exact, rtol=0, atol=0, equal_nan=True)


@pytest.fixture
def tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")


@pytest.mark.parametrize("data", DATA)
def test_error_is_within_twice_that_of_cublas(device, data):
    for size in SIZES:
        assert_all_accurate(*DATA[data](*size))


@pytest.mark.parametrize("data", ["normal", "positive"])
def test_a_very_long_sum_does_not_drift(device, data):
    assert_all_accurate(*DATA[data](136, 72, 65536))


@pytest.mark.parametrize("k", [8, 1031, 2048])
def test_inf_and_nan_land_where_they_should(device, k):
    a, b = normal(136, k).sign(), normal(k, 72).sign()
    # A middle part of zero, of the other sign and of the same; no high part; and nothing at all.
    b[3] = 0
    b[3, :7] = b.new_tensor([1, 2 - 2**-12, 1 + 2**-12, -1 - 2**-20, 2**-149, math.inf, -math.inf])
    a[:, 3] = 0
    a[0, 3], a[70, 3], a[135, k - 1], a[20], b[k - 2, 71] = math.inf, -math.inf, *[math.nan] * 3
    a[100, 0], a[100, k - 1] = math.inf, -math.inf
    assert_all_exact(a, b)
    assert_all_exact(b.T, a.T)


def test_a_product_that_overflows_has_its_sign(device):
    a, b = normal(136, 40).abs() * 2.0**100 + 2.0**100, normal(40, 72).abs() * 2.0**90 + 2.0**90
    a[::2] *= -1
    assert_all_exact(a, b)


def test_a_row_of_nan_leaves_the_other_rows_as_they_were(device):
    a, b = normal(136, 264), normal(264, 72)
    spoiled = a.index_fill(0, torch.tensor([5], device=device), math.nan)
    for (name, before), (_, after) in zip(results(a, b), results(spoiled, b), strict=True):
        assert torch.equal(before[6:], after[6:]), name


def test_the_identity_changes_no_bit(device):
    bits = torch.randint(-(2**31), 2**31, (136, 136), device=device).int()
    any_finite = bits.view(torch.float32).nan_to_num()
    for values in (normal(136, 136), any_finite, any_finite * 2.0**-100):
        assert_all_exact(values, torch.eye(136, device=device))
        assert_all_exact(torch.eye(136, device=device), values)


def test_whole_numbers_are_exact(device):
    def whole(reach, *shape):
        return torch.randint(-reach, reach + 1, shape, device=device).float()

    assert_all_exact(whole(100, 136, 1000), whole(100, 1000, 72))
    assert_all_exact(whole(1000, 136, 16), whole(1000, 16, 72))
    assert_all_exact(whole(2**19, 136, 8), whole(4, 8, 72))


@pytest.mark.parametrize("data", ["normal", "positive"])
@pytest.mark.parametrize("k", [520, 523])
def test_tf32_rounds_as_cublas_does_in_every_major_order(device, tf32, data, k):
    a, b = DATA[data](200, 264, k)
    for left in (a, a.T.contiguous().T):
        for right in (b, b.T.contiguous().T):
            assert_all_accurate(left, right)
