"""What a prepared op remembers of one call must not leak into another."""

import weakref

import pytest
import torch

import hpc_ops
from tests.contract.memory import LAYOUTS

pytestmark = pytest.mark.gpu


def heads(device, count=3):
    return torch.randn(count, 2, 4, 70, 32, device=device, dtype=torch.float16).unbind()


def test_one_shape_in_many_layouts(device):
    q, k, v = heads(device)
    expected = hpc_ops.flash_attention(q, k, v)
    for layout in LAYOUTS * 2:
        moved = layout(k)
        if torch.equal(moved, k):
            assert torch.equal(hpc_ops.flash_attention(q, moved, v), expected)


def test_each_call_drops_other_weights(device):
    q, k, v = heads(device)
    first, second = (hpc_ops.scaled_dot_product_attention(q, k, v, None, 0.5) for _ in range(2))
    assert not torch.equal(first, second)


def test_no_tensor_is_kept(device):
    q, k, v = (t[:, :, :67].requires_grad_() for t in heads(device))
    out = hpc_ops.flash_attention(q, k, v)
    tensors = [weakref.ref(t) for t in (q, k, v, out, *torch.autograd.grad(out.sum(), (q, k, v)))]
    del q, k, v, out
    assert not any(tensor() is not None for tensor in tensors)
