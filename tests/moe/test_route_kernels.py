"""The router's kernels at every width class, against the plain formula."""

from itertools import cycle, product

import pytest
import torch

import hpc_ops
from hpc_ops.profiling.accuracy import assert_accurate
from tests.contract import FLOATS
from tests.moe.formula import OPTIONS, route

pytestmark = pytest.mark.gpu


def run(function, logits, k, grad, **options):
    logits = logits.detach().requires_grad_()
    weights, ids = function(logits, k, **options)
    return ids, weights, *torch.autograd.grad(weights, logits, grad.to(logits.dtype))


@pytest.mark.parametrize("experts", [1, 8, 33, 64, 65, 160, 256, 257, 513, 1024, 3000])
def test_any_number_of_experts(experts):
    torch.manual_seed(0)
    dtypes = cycle(FLOATS)
    for k, options in product({min(k, experts) for k in (1, 8, 33, 1024)}, OPTIONS):
        dtype = next(dtypes)
        logits = (2 * torch.randn(67, experts, device="cuda")).to(dtype)
        grad = torch.randn(67, k, device="cuda").to(dtype)
        stock = run(route, logits, k, grad, **options)
        exact = run(route, logits.double(), k, grad, **options)
        for plan in hpc_ops.candidates(hpc_ops.moe_route, logits, k):
            with hpc_ops.settings(strict=True):
                ours = run(hpc_ops.moe_route, logits, k, grad, algorithm=plan.name, **options)
            assert_accurate(ours, stock, exact, f"{plan.name}, {k=}, {dtype}, {options}")
