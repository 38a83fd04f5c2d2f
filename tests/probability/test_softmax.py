import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import hpc_ops
from tests.contract import FLOATS, Call, Case
from tests.contract.trial import Trial

FUNCTIONS = ("softmax", "log_softmax")
# These reach part of a warp, shared memory, a block, a cluster, the whole card, and columns.
PLACES = [
    ((6, 40), 1),
    ((40000, 99), 1),
    ((6, 3001), 1),
    ((6, 70001), 1),
    ((6, 600000), 1),
    ((5000, 6), 0),
]


def check(name, inputs, device, dtype):
    case = Case(name, inputs, getattr(hpc_ops, name), getattr(F, name))
    trial = Trial.of(case, device, dtype)
    trial.assert_same_strides(trial.check())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_every_row_tail(device, dtype):
    widths = [*range(1, 4101), 50257]
    zeros = torch.zeros(3 * widths[-1], device=device, dtype=dtype)
    rows = [hpc_ops.softmax(zeros[: 3 * width].view(3, width), 1).flatten() for width in widths]
    sizes = torch.tensor(widths, device=device)
    expected = sizes.double().reciprocal().repeat_interleave(3 * sizes)
    torch.testing.assert_close(
        torch.cat(rows).double(), expected, rtol=torch.finfo(dtype).eps, atol=0
    )


def test_large_offset(device):
    result = hpc_ops.log_softmax(torch.full((3,), -1e7, device=device), 0)
    assert result.tolist() == pytest.approx([-math.log(3)] * 3)


def test_subnormal_probabilities_are_kept(device):
    assert hpc_ops.softmax(torch.tensor([0.0, -95.0], device=device), 0)[1] > 0


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(("shape", "dim"), PLACES)
def test_special_values_stay_in_their_own_distribution(device, name, shape, dim):
    def inputs(make):
        x = make(*shape).detach()
        samples = x.movedim(dim, -1)
        samples[0] = -math.inf
        samples[1, :-1] = -math.inf
        samples[2, -1] = math.nan
        samples[4, 0] = math.inf
        samples[5] = torch.finfo(x.dtype).min
        return Call(x.requires_grad_(), dim)

    check(name, inputs, device, torch.bfloat16)


@given(
    name=st.sampled_from(FUNCTIONS),
    shape=st.lists(st.sampled_from([1, 2, 3, 8, 12, 33, 65]), min_size=1, max_size=3),
    dim=st.integers(0, 2),
    dtype=st.sampled_from(FLOATS),
)
def test_any_shape_and_dimension(device, name, shape, dim, dtype):
    check(name, lambda make: Call(make(*shape) * 4, dim % len(shape)), device, dtype)


def test_dtype_narrows_the_input_first(device):
    x = torch.randn(5, 64, device=device)
    result = hpc_ops.softmax(x, 1, dtype=torch.float16)
    assert torch.equal(result, hpc_ops.softmax(x.half(), 1))


def test_fp64_result_comes_from_stock_torch(device):
    x = torch.randn(5, 64, device=device)
    with hpc_ops.settings(strict=False):
        result = hpc_ops.softmax(x, 1, dtype=torch.float64)
    assert torch.equal(result, x.softmax(1, torch.float64))


@pytest.mark.parametrize(("dims", "dim"), [(1, 0), (2, 1), (3, 0), (4, 1)])
def test_implicit_dimension_warns_the_caller(device, dims, dim):
    x = torch.randn([3] * dims, device=device)
    with pytest.warns(UserWarning, match="Implicit dimension") as warnings:
        result = hpc_ops.softmax(x)
    assert warnings[0].filename == __file__
    assert torch.equal(result, hpc_ops.softmax(x, dim))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_double_backward(device, name):
    x = torch.randn(4, 33, device=device, requires_grad=True)
    upstream = torch.randn_like(x)

    def curvature(function):
        (slope,) = torch.autograd.grad(function(x, 1), x, upstream, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    with hpc_ops.settings(strict=False):
        torch.testing.assert_close(curvature(getattr(hpc_ops, name)), curvature(getattr(F, name)))


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [0, 1])
def test_offsets_beyond_32_bits(device, dim):
    rows = torch.empty(2**31 + 1000, device=device, dtype=torch.bfloat16)
    rows = rows.as_strided((3, 1000), (2**30, 1)).copy_(torch.randn(3, 1000))
    x = rows.view(3, 10, 100) if dim else rows
    assert torch.equal(hpc_ops.softmax(x, 1), hpc_ops.softmax(x.contiguous(), 1))
