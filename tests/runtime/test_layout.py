import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hpc_ops.runtime.layout import aligned_copy, as_rows, rows_are_packed

DIMENSIONS = st.tuples(st.integers(1, 3), st.sampled_from([0, 1, 2, 3, 4, 6, 12]))


@settings(max_examples=300)
@given(st.lists(DIMENSIONS, min_size=1, max_size=4), st.integers(1, 4))
def test_rows_hold_the_tensors_values_under_any_strides(dimensions, dims):
    shape, strides = zip(*dimensions, strict=True)
    tensor, dims = torch.arange(100).as_strided(shape, strides), min(dims, len(shape))
    width = math.prod(shape[-dims:])
    rows, stride = as_rows(tensor, dims, width)
    seen = rows.as_strided((tensor.numel() // width, width), (stride, 1))
    assert torch.equal(seen, tensor.reshape(-1, width))


def test_a_slice_of_dense_rows_is_not_copied():
    tensor = torch.empty(2, 3, 40)[..., 8:24]
    rows, stride = as_rows(tensor, 1, 16)
    assert rows is tensor and stride == 40


def test_packs_need_an_aligned_address_stride_and_width():
    tensor = torch.empty(64)
    assert rows_are_packed(8, 4, (tensor, 12), (None, 1))
    assert not rows_are_packed(6, 4, (tensor, 12))
    assert not rows_are_packed(8, 4, (tensor, 10))
    assert not rows_are_packed(8, 4, (tensor, 12), (tensor[1:], 12))


def test_only_a_misplaced_tensor_is_copied():
    tensor = torch.arange(8.0)
    assert aligned_copy(tensor) is tensor
    for view in (tensor[1:], tensor[::2]):
        copy = aligned_copy(view)
        assert copy.is_contiguous() and copy.data_ptr() % 16 == 0 and torch.equal(copy, view)
