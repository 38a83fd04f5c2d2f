import copy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import hpc_ops
from hpc_ops import sparse

FIXTURE = Path(__file__).with_name("linear_version_1.safetensors")


def mlp(device, dtype=torch.bfloat16):
    layers = hpc_ops.nn.Linear(72, 100, activation="gelu"), nn.Linear(100, 50, bias=False)
    return nn.Sequential(*layers).to(device, dtype)


@pytest.mark.parametrize("method", ["rows", "tiles"])
def test_a_sparse_model_is_the_pruned_one_in_both_passes(method, device):
    model, x = mlp(device), torch.randn(17, 72, device=device).bfloat16()
    dense = copy.deepcopy(model)
    for layer in dense:
        layer.weight.data = sparse.prune(layer.weight.data, method=method)
    assert sparse.sparsify_model(model, method=method) == (("0", "1"), {})
    outputs = model(x), dense(x)
    torch.testing.assert_close(*outputs, rtol=0.02, atol=0.01)
    torch.autograd.backward([out.sum() for out in outputs])
    for ours, theirs in zip(model, dense, strict=True):
        grad = sparse.CompressedTensor(ours.values.grad, ours.metadata, *ours.weight.shape)
        expected = theirs.weight.grad * (theirs.weight != 0)
        torch.testing.assert_close(grad.to_dense(), expected, rtol=0.02, atol=0.05)


def test_training_under_autocast_keeps_the_pattern(device):
    layer, x = sparse.Linear(30, 20, device=device), torch.randn(64, 30, device=device)
    kept = layer.weight.to_dense() != 0
    target = x @ (torch.randn(20, 30, device=device) * kept).T
    optimizer = torch.optim.Adam(layer.parameters(), 0.1)
    for _ in range(60):
        with torch.autocast(device, torch.bfloat16):
            out = layer(x)
        optimizer.zero_grad()
        (out - target).square().mean().backward()
        optimizer.step()
    assert out.dtype == torch.bfloat16 and (out - target).norm() < 0.1 * target.norm()
    assert torch.equal(layer.weight.to_dense() != 0, kept)
    assert layer.values.count_nonzero() == kept.sum()


def test_a_cast_changes_only_the_values(device):
    layer = sparse.Linear(70, 9, device=device)
    dense = layer.weight.to_dense()
    assert torch.equal(layer.half().weight.to_dense(), dense.half())


def test_it_compiles_and_exports(device):
    model, x = mlp(device), torch.randn(5, 72, device=device).bfloat16()
    sparse.sparsify_model(model)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(compiled(x), model(x))
    assert torch.equal(torch.export.export(model, (x,)).module()(x), model(x))


def test_layers_that_are_left_and_why(device):
    names = "plain", "pruned", "spared", "tied"
    model = nn.ModuleDict({name: nn.Linear(8, 8, device=device) for name in names})
    model.table = nn.Embedding(8, 8, _weight=model.tied.weight)
    model.pruned.weight = nn.Parameter(sparse.prune(model.pruned.weight.data), False)
    report = sparse.sparsify_model(model, method=None, skip="spared")
    assert report.layers == ("pruned",) and not model.pruned.values.requires_grad
    assert report.skipped == {
        "plain": "its weight is not 2:4 sparse",
        "spared": "it is covered by `skip`",
        "tied": "its weight is tied to `table.weight`",
    }
    assert sparse.sparsify_model(model).skipped["pruned"] == "it is already sparse"


def test_an_encoder_calls_its_sparse_layers(device):
    block = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, device=device).eval()
    dense, x = copy.deepcopy(block), torch.randn(2, 5, 16, device=device)
    sparse.sparsify_model(block)
    for layer in (dense.linear1, dense.linear2):
        layer.weight.data = sparse.prune(layer.weight.data)
    with torch.no_grad():
        torch.testing.assert_close(block(x), dense(x), rtol=1e-3, atol=1e-3)


def test_a_state_dict_fills_a_model_made_on_the_meta_device(device):
    model, empty, x = mlp(device), mlp("meta"), torch.randn(5, 72, device=device).bfloat16()
    for each in (model, empty):
        sparse.sparsify_model(each)
    empty.to_empty(device=device).load_state_dict(model.state_dict())
    assert torch.equal(empty(x), model(x))


def test_version_1_still_loads(device):
    dense = sparse.prune((torch.arange(70 * 72).view(70, 72) * 37 % 101 - 50).bfloat16())
    layer = sparse.Linear(72, 70, device=device, dtype=torch.bfloat16)
    layer.load_state_dict(load_file(FIXTURE))
    out = layer(torch.eye(72, device=device).bfloat16())
    assert torch.equal(out.cpu(), dense.T + torch.arange(70))


@pytest.mark.parametrize(
    ("key", "change", "words"),
    [
        ("layout", lambda layout: layout + 1, r"to be \[1, 4, 70, 72\], got \[2, 5, 71, 73\]"),
        ("metadata", torch.zeros_like, "damaged codes"),
        ("metadata", torch.Tensor.half, "dtype torch.int32"),
    ],
)
def test_a_state_dict_that_does_not_fit_changes_nothing(key, change, words):
    layer, state = sparse.Linear(72, 70), load_file(FIXTURE)
    before = layer.weight.to_dense()
    with pytest.raises(RuntimeError, match=words):
        layer.load_state_dict(state | {key: change(state[key])})
    assert torch.equal(layer.weight.to_dense(), before)


def test_from_dense_shares_the_bias_and_keeps_the_activation(device):
    dense = hpc_ops.nn.Linear(8, 4, device=device, activation="relu").eval()
    layer = sparse.Linear.from_dense(dense, "1:2")
    assert layer.bias is dense.bias and not layer.training
    assert layer.extra_repr().endswith("bias=True, pattern='1:2', activation='relu'")
    with pytest.raises(ValueError, match="2:4 sparse"):
        sparse.Linear.from_dense(dense, method=None)
