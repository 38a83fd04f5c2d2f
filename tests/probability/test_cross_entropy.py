import math
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import hpc_ops
from tests.contract import FLOATS, Call, Case
from tests.contract.trial import Trial
from tests.probability.cases import labels, probabilities

REDUCTIONS = ("none", "sum", "mean")


def check(inputs, device, dtype=torch.float32):
    Trial.of(Case("loss", inputs, hpc_ops.cross_entropy, F.cross_entropy), device, dtype).check()


@given(
    targets=st.sampled_from([labels, probabilities]),
    shape=st.lists(st.sampled_from([1, 2, 5, 12, 33]), min_size=2, max_size=4),
    weighted=st.booleans(),
    reduction=st.sampled_from(REDUCTIONS),
    smoothing=st.sampled_from([0.0, 0.1, 1.0]),
    dtype=st.sampled_from(FLOATS),
)
def test_any_combination(device, targets, shape, weighted, reduction, smoothing, dtype):
    check(targets(shape, weighted, reduction=reduction, label_smoothing=smoothing), device, dtype)


def test_prefix_of_negative_infinity(device):
    x = torch.tensor([[-math.inf] * 70000 + [3.0]], device=device, requires_grad=True)
    loss = hpc_ops.cross_entropy(x, torch.tensor([70000], device=device))
    loss.backward()
    assert loss == 0
    assert not x.grad.any()


def test_each_row_has_its_own_upstream_gradient(device):
    x = torch.zeros(3, 2, device=device, requires_grad=True)
    loss = hpc_ops.cross_entropy(
        x, torch.zeros(3, dtype=torch.int64, device=device), reduction="none"
    )
    loss.backward(torch.arange(3.0, device=device))
    assert x.grad.tolist() == [[0, 0], [-0.5, 0.5], [-1, 1]]


@pytest.mark.gpu
def test_gradient_is_scaled_before_it_is_rounded(device):
    x = torch.zeros(4096, 32768, device=device, dtype=torch.float16, requires_grad=True)
    with torch.autocast(device):
        loss = hpc_ops.cross_entropy(x, torch.zeros(4096, dtype=torch.int64, device=device))
    (loss * 65536).backward()
    assert (x.grad[:, 1:] == 2**-11).all()


def test_smoothing_with_an_ignored_row(device):
    x = torch.tensor([[0.0, 0, 0, 0], [9, 0, 0, 0]], device=device)
    loss = hpc_ops.cross_entropy(x, torch.tensor([1, -100], device=device), label_smoothing=0.2)
    assert loss.item() == pytest.approx(math.log(4))


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("shape", [(6, 40), (6, 30001), (6, 40, 1, 3)])
def test_special_values(device, shape, smoothing):
    def inputs(make):
        x = make(*shape).detach()
        x[0] -= 1e7
        x[1, 1:] = -math.inf
        x[2, -1] = math.nan
        x[3] = -math.inf
        x[4, 1] = math.inf
        target = make.integers(0, 1, shape[0], *shape[2:])
        return Call(x.requires_grad_(), target, reduction="none", label_smoothing=smoothing)

    check(inputs, device)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_every_target_ignored(device, reduction):
    check(lambda make: Call(make(4, 9), make.integers(-100, -99, 4), reduction=reduction), device)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("targets", [labels, probabilities])
def test_empty_batch(device, targets, reduction):
    check(targets((0, 9), reduction=reduction), device)


@pytest.mark.parametrize(
    "inputs",
    [
        lambda make: Call(make(4, 9), make.integers(0, 9, 4, dtype=torch.uint8)),
        lambda make: Call(make(9).detach(), make.integers(0, 9, 1), reduction="none"),
        lambda make: Call(make(9), make(9).softmax(0), reduction="none"),
        lambda make: Call(make(4, 9), make(4, 9, dtype=torch.float16).detach().softmax(1)),
        lambda make: Call(make(4, 9), make.integers(0, 9, 4), label_smoothing=-0.5),
        lambda make: Call(make(2, 5, 9).mT, make(2, 5, 9).softmax(2).mT, reduction="none"),
    ],
    ids=["bytes", "one_label", "unbatched", "narrow_target", "negative_smoothing", "classes_last"],
)
def test_other_forms_that_torch_takes(device, inputs):
    check(inputs, device)


def test_legacy_reduction_arguments(device):
    x, target = torch.randn(4, 9, device=device), torch.arange(4, device=device)
    with pytest.warns(UserWarning, match="size_average"):
        loss = hpc_ops.cross_entropy(x, target, size_average=False)
    assert loss == hpc_ops.cross_entropy(x, target, reduction="sum")


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_double_backward(device, smoothing):
    x = torch.randn(4, 33, device=device, requires_grad=True)
    target, weight = torch.tensor([1, -100, 5, 32], device=device), torch.rand(33, device=device)

    def curvature(function):
        loss = function(x, target, weight, label_smoothing=smoothing)
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    with hpc_ops.settings(strict=False):
        torch.testing.assert_close(curvature(hpc_ops.cross_entropy), curvature(F.cross_entropy))


@pytest.mark.gpu
@pytest.mark.parametrize("autocast", [False, True])
def test_only_the_gradient_is_as_large_as_the_logits(device, autocast):
    x = torch.randn(512, 32000, device=device, dtype=torch.bfloat16, requires_grad=True)
    target = torch.randint(32000, (512,), device=device)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        loss = hpc_ops.cross_entropy(x, target, label_smoothing=0.1)
    assert torch.cuda.max_memory_allocated() - before < x.nbytes / 100
    loss.backward()
    assert torch.cuda.max_memory_allocated() - before < x.nbytes * 1.1


@pytest.mark.gpu
@pytest.mark.slow
def test_target_out_of_range_asserts_on_the_device():
    # The assertion ends the CUDA context, as torch's does, so it needs a process of its own.
    script = (
        "import torch, hpc_ops; x = torch.zeros(2, 40, device='cuda');"
        "hpc_ops.cross_entropy(x, torch.tensor([0, 40], device='cuda')).item()"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "device-side assert triggered" in result.stderr
    assert "a target is not a class" in result.stdout + result.stderr
