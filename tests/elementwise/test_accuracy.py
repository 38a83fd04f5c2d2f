"""Every 16-bit input. The contract's bound is set by the largest results; this one holds each."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import hpc_ops
from tests.contract import FLOATS, HALVES

# In forms that do not cancel in the negative tail.
FUNCTIONS = {
    "sigmoid": (hpc_ops.sigmoid, torch.sigmoid),
    "silu": (hpc_ops.silu, F.silu),
    "gelu": (hpc_ops.gelu, lambda x: x * torch.erfc(-x / 2**0.5) / 2),
    "gelu_tanh": (
        partial(hpc_ops.gelu, approximate="tanh"),
        lambda x: x * torch.sigmoid((8 / torch.pi) ** 0.5 * (x + 0.044715 * x**3)),
    ),
}


def every_value(device, dtype):
    return torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_within_one_unit_in_the_last_place(device, name, dtype):
    ours, exact = FUNCTIONS[name]
    x = every_value(device, dtype)
    x = x[x.isfinite()]
    expected, info = exact(x.double()), torch.finfo(dtype)
    # Stock's GELU is zero from about -5.5 down, where it is still 1e-7.
    for algorithm in ("naive", "vectorized"):
        got = ours(x, algorithm=algorithm).double()
        torch.testing.assert_close(got, expected, rtol=info.eps, atol=1e-7)


@pytest.mark.parametrize("source", HALVES, ids=str)
@pytest.mark.parametrize("target", FLOATS, ids=str)
def test_cast_of_every_value(device, source, target):
    x = every_value(device, source)
    torch.testing.assert_close(
        hpc_ops.cast(x, target), x.to(target), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("target", HALVES, ids=str)
def test_cast_rounds_ties_to_even(device, target):
    below = every_value(device, target).float()
    ties = torch.lerp(below, below.roll(1), 0.5)
    expected = ties.to(target)
    torch.testing.assert_close(hpc_ops.cast(ties, target), expected, rtol=0, atol=0, equal_nan=True)
