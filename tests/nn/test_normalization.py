import pytest
import torch

import hpc_ops
from tests.contract.case import Make
from tests.nn.judging import assert_like_stock, randomized

pytestmark = [
    pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"]),
    pytest.mark.parametrize("affine", [True, False], ids=["affine", "plain"]),
    pytest.mark.parametrize("shape", [(40,), (6, 40)], ids=["1d", "2d"]),
]


class AddThenNorm(torch.nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm = norm

    def forward(self, x, residual):
        total = x + residual
        return self.norm(total), total


def twins(name, shape, affine, device):
    ours, stock = (
        getattr(nn, name)(shape, 0.25, affine, device=device, dtype=torch.bfloat16)
        for nn in (hpc_ops.nn, torch.nn)
    )
    ours.load_state_dict(randomized(stock).state_dict())
    return ours, stock


def test_without_a_residual(name, shape, affine, device):
    assert_like_stock(*twins(name, shape, affine, device), Make(device, torch.bfloat16)(5, 6, 40))


def test_with_a_residual(name, shape, affine, device):
    make = Make(device, torch.bfloat16)
    ours, stock = twins(name, shape, affine, device)
    assert_like_stock(ours, AddThenNorm(stock), make(5, 6, 40), residual=make(5, 6, 40))


def test_wrong_shapes_are_refused(name, shape, affine, device):
    make = Make(device, torch.bfloat16)
    ours, _ = twins(name, shape, affine, device)
    with pytest.raises(RuntimeError, match="to end in the normalized dimensions"):
        ours(make(5, 6, 48), residual=make(5, 6, 48))
    with pytest.raises(RuntimeError, match=r"`residual` to have shape \[5, 6, 40\], got \[6, 40\]"):
        ours(make(5, 6, 40), residual=make(6, 40))
