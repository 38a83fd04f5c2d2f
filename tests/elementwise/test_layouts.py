"""Any strides, on every plan. Sums and copies round as torch's do, so the results must be equal."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hpc_ops
from tests.contract import FLOATS
from tests.contract.memory import same_bits
from tests.elementwise.layouts import shapes, views

DTYPES = st.sampled_from(FLOATS)


def each_plan(function, *args):
    if not args[0].is_cuda:
        return [None]
    return [plan.name for plan in hpc_ops.candidates(function, *args) if not plan.vendor]


@settings(max_examples=150)
@given(data=st.data(), shape=shapes())
def test_add(device, data, shape):
    x, y = (data.draw(views(shape, broadcast=True)).random(device, data.draw(DTYPES)) for _ in "xy")
    expected = x + y
    for algorithm in each_plan(hpc_ops.add, x, y):
        total = hpc_ops.add(x, y, algorithm=algorithm)
        assert same_bits(total, expected), algorithm
        # Torch's order has quirks around sizes of 1, and on the CPU where it promotes.
        if 1 not in total.shape and x.dtype == y.dtype:
            assert total.stride() == expected.stride()


@settings(max_examples=100)
@given(data=st.data(), shape=shapes(), dtype=DTYPES)
def test_transpose(device, data, shape, dtype):
    x = data.draw(views(shape, broadcast=True)).random(device, dtype)
    dims = [data.draw(st.integers(-len(shape), len(shape) - 1)) for _ in range(2)]
    for algorithm in each_plan(hpc_ops.transpose_copy, x, *dims):
        y = hpc_ops.transpose_copy(x, *dims, algorithm=algorithm)
        assert y.is_contiguous()
        assert same_bits(y, x.transpose(*dims)), algorithm
        y.fill_(torch.nan)  # The next plan is given this memory.


@settings(max_examples=60)
@given(data=st.data(), shape=shapes(), dtype=DTYPES)
def test_in_place_writes_only_its_view(device, data, shape, dtype):
    view = data.draw(views(shape))
    start = torch.randn(view.extent() + 16, device=device, dtype=dtype)
    expected = start.clone()
    view.over(expected).relu_()
    for algorithm in each_plan(hpc_ops.relu, view.over(start), True):
        buffer = start.clone()
        hpc_ops.relu(view.over(buffer), True, algorithm=algorithm)
        assert torch.equal(buffer, expected), algorithm


@pytest.mark.parametrize("dims", [7, 10])
def test_more_dimensions_than_a_kernel_walks(device, dims):
    x = torch.randn([3] * dims, device=device)
    corner = x[(slice(2),) * dims]
    with hpc_ops.settings(strict=False):
        assert torch.equal(hpc_ops.add(corner, corner.clone()), 2 * corner)
        assert torch.equal(hpc_ops.transpose_copy(corner, 0, -1), corner.transpose(0, -1))
        expected = x.clone()
        expected[(slice(2),) * dims].relu_()
        hpc_ops.relu(corner, True)
    assert torch.equal(x, expected)


def test_transpose_keeps_every_bit(device):
    bits = torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(256, 256)
    assert same_bits(hpc_ops.transpose_copy(bits.view(torch.float16), 0, 1), bits.T)


def test_huge_stride_of_a_single_row(device):
    x = torch.randn(40, device=device).as_strided((1, 40), (2**45 + 1, 1))
    assert torch.equal(hpc_ops.relu(x), x.relu())
    assert torch.equal(hpc_ops.transpose_copy(x, 0, 1), x.T)


@pytest.mark.gpu
def test_more_batches_than_a_grid_has_rows(device):
    x = torch.randn(65537, 8, 8, device=device, dtype=torch.bfloat16)
    for algorithm in each_plan(hpc_ops.transpose_copy, x, 1, 2):
        assert torch.equal(hpc_ops.transpose_copy(x, 1, 2, algorithm=algorithm), x.mT)


@pytest.mark.gpu
def test_offsets_past_32_bits(device):
    rows, width = 2**16 + 8, 2**15
    x = hpc_ops.fill_(torch.empty(rows, width, device=device, dtype=torch.bfloat16), -1)
    ends = x[:: 2**15, :200].normal_()
    assert ends.stride() == (2**30, 1)
    assert torch.equal(hpc_ops.add(ends, ends[0]), ends + ends[0])
    for algorithm in ("strided", "padded"):
        assert torch.equal(hpc_ops.transpose_copy(ends, 0, 1, algorithm=algorithm), ends.T)
    assert torch.equal(hpc_ops.transpose_copy(x[:, :64], 0, 1), x[:, :64].T)
    expected = x[-8:].relu()
    assert torch.equal(hpc_ops.relu(x, True)[-8:], expected)
    hpc_ops.random.normal_(x)
    assert 0.98 < x[-8:].float().std() < 1.02
    assert not torch.equal(x[-8:], x[:8])
