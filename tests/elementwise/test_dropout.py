import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import hpc_ops
from hpc_ops.elementwise.orders import memory_order
from hpc_ops.elementwise.philox import random_words
from tests.contract import FLOATS
from tests.contract.memory import LAYOUTS, transposed


def ones(device, *shape):
    return torch.ones(shape, device=device, requires_grad=True)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_mask_is_the_keys_stream_in_memory_order(device, dtype, layout):
    x = layout(torch.ones(5, 33, 41, device=device, dtype=dtype))
    y = torch.ops.hpc_ops.dropout(x, 0.25, None, None, -5, 12, None)
    words = random_words(x.cpu(), memory_order(y.stride()), (None, -5, 12))
    assert torch.equal(y.cpu() != 0, words >= 2**30)


@pytest.mark.parametrize("p", [1e-4, 0.1, 0.999])
def test_share_dropped(device, p):
    count = 1 << 24 if device == "cuda" else 1 << 18
    dropped = (hpc_ops.dropout(torch.ones(count, device=device), p) == 0).sum()
    assert abs(dropped - count * p) < 5 * math.sqrt(count * p * (1 - p))


def test_probabilities_of_zero_and_one(device):
    x = ones(device, 100)
    assert hpc_ops.dropout(x, 0) is x
    assert hpc_ops.dropout(x, 0.5, training=False) is x
    y = hpc_ops.dropout(x, 1)
    assert not y.any()
    assert not torch.autograd.grad(y.sum(), x)[0].any()


def test_backward_keeps_no_mask(device):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()), id):
        hpc_ops.dropout(ones(device, 1000))
    assert sum(saved) <= 2


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS[:-1])
def test_backward_has_the_same_mask_in_any_layout(device, layout, inplace):
    x = ones(device, 3, 40, 24)
    source = layout(x.detach()).copy_(x)
    y = hpc_ops.dropout(source, inplace=inplace)
    assert (y is source) == inplace
    for gradient in (torch.ones_like(x), transposed(torch.ones_like(x))):
        assert torch.equal(torch.autograd.grad(y, x, gradient, retain_graph=True)[0], y)


def test_second_and_batched_gradients_have_the_same_mask(device):
    x = ones(device, 6, 50)
    y = hpc_ops.dropout(x.T)
    (first,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    assert torch.equal(torch.autograd.grad(first.sum(), x, retain_graph=True)[0].T, 4 * y)
    with hpc_ops.settings(strict=False):
        (batched,) = torch.autograd.grad(y, x, y.new_ones(2, 50, 6), is_grads_batched=True)
    assert torch.equal(batched.mT, y.expand(2, -1, -1))


def block(x):
    return hpc_ops.dropout(hpc_ops.dropout(x).square())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_masks(device, reentrant):
    x = ones(device, 1000)
    y = checkpoint(block, x, use_reentrant=reentrant)
    y.sum().backward()
    assert torch.equal(x.grad, 2 * y)


@pytest.mark.slow
def test_compiled_masks_differ_and_reach_backward(device):
    @torch.compile(fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    def three_ways(x):
        first, second = hpc_ops.dropout(x), hpc_ops.dropout(x)
        return first, second, checkpoint(block, x, use_reentrant=False)

    x = ones(device, 1000)
    first, second, third = three_ways(x)
    (first + 3 * second + 9 * third).sum().backward()
    assert torch.equal(x.grad, first + 3 * second + 18 * third)
    assert not torch.equal(first, second)
    assert not torch.equal(first, three_ways(x)[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_generator(device, dtype):
    x = torch.ones(1000, device=device, dtype=dtype)
    with hpc_ops.settings(strict=False):
        first, second = (
            hpc_ops.dropout(x, 0.75, generator=torch.Generator(device).manual_seed(1)) for _ in "ab"
        )
    assert torch.equal(first, second)
    assert first.unique().tolist() == [0, 4]
    assert 180 < first.count_nonzero() < 320


@pytest.mark.gpu
def test_graph_replays_draw_new_masks_for_both_passes(device):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x = ones(device, 1000)
        y = hpc_ops.dropout(x)
        (gradient,) = torch.autograd.grad(y.sum(), x)
    graph.replay()
    first = y.clone()
    graph.replay()
    assert not torch.equal(y, first)
    assert torch.equal(gradient, y)
