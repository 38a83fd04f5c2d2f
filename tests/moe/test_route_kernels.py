"""The router's kernels at every width class, against the plain formula."""

import pytest
import torch

import hpc_ops
from hpc_ops.profiling.accuracy import assert_accurate
from tests.moe.formula import OPTIONS, route

pytestmark = pytest.mark.gpu


def run(function, logits, k, grad, **options):
    logits = logits.detach().requires_grad_()
    weights, ids = function(logits, k, **options)
    return ids, weights, *torch.autograd.grad(weights, logits, grad.to(logits.dtype))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_any_number_of_experts(dtype, options):
    torch.manual_seed(0)
    for experts in (1, 2, 8, 32, 33, 60, 64, 65, 128, 160, 256, 257, 384, 512, 513, 1000, 1024):
        logits = (2 * torch.randn(67, experts, device="cuda")).to(dtype)
        for k in {min(k, experts) for k in (1, 8, 33, 1024)}:
            grad = torch.randn(67, k, device="cuda").to(dtype)
            with hpc_ops.settings(strict=True):
                ours = run(hpc_ops.moe_route, logits, k, grad, **options)
            stock = run(route, logits, k, grad, **options)
            exact = run(route, logits.double(), k, grad, **options)
            for name, *results in zip(("ids", "weights", "grad"), ours, stock, exact, strict=True):
                assert_accurate(*results, f"{name}, {experts=}, {k=}")
