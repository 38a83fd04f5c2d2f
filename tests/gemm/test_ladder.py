"""What the contract's cases leave out for the ladder's steps, which they reach as plans."""

from functools import partial

import pytest
import torch

import hpc_ops
from hpc_ops.gemm.routes.ladder import STEPS
from hpc_ops.profiling.accuracy import assert_accurate
from tests.contract import FLOATS, Case
from tests.contract.trial import Trial, noting
from tests.gemm.cases import in_majors, layer, stock_linear

pytestmark = pytest.mark.gpu


def check_each_step(ours, stock, inputs, dtype, device):
    trial = Trial.of(Case("ladder", inputs, ours, stock), device, dtype)
    for step in STEPS:
        with noting(step):
            trial.check(partial(ours, algorithm=step))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("majors", ["rr", "rc", "cr", "cc"])
def test_whole_tiles_and_edges_in_each_major_order(device, dtype, majors):
    inputs = in_majors(majors, 264, 136, 200, batch=(2,))
    check_each_step(hpc_ops.matmul, torch.matmul, inputs, dtype, device)


@pytest.mark.parametrize("dtype", FLOATS)
def test_odd_sizes_with_the_whole_epilogue(device, dtype):
    inputs = layer((131,), 133, 67, residual=True, activation="gelu")
    check_each_step(hpc_ops.linear, stock_linear, inputs, dtype, device)


@pytest.mark.parametrize("offset", [0, 3])
def test_a_long_fp32_sum_does_not_drift(device, offset):
    a, b = (torch.randn(shape, device=device) + offset for shape in ((9, 200_000), (200_000, 17)))
    for step in STEPS:
        assert_accurate(hpc_ops.matmul(a, b, algorithm=step), a @ b, a.double() @ b.double(), step)


@pytest.mark.parametrize("value", [float("inf"), float("nan"), 3e38, 1e-40])
def test_fp32_at_the_ends_of_its_range(device, value):
    a, b = torch.zeros(40, 72, device=device), torch.rand(72, 24, device=device)
    a[3, 5] = value
    for step in STEPS:
        assert_accurate(hpc_ops.matmul(a, b, algorithm=step), a @ b, a.double() @ b.double(), step)


def test_half_factors_with_an_fp32_output(device):
    a, b = torch.randn(2, 72, 72, device=device).bfloat16()
    stock, exact = a.float() @ b.float(), a.double() @ b.double()
    for step in STEPS:
        assert_accurate(hpc_ops.mm(a, b, torch.float32, algorithm=step), stock, exact, step)
