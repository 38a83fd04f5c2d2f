"""A converted model behaves as it did, with all that users attach to models."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint

import hpc_ops
from hpc_ops.profiling.accuracy import assert_accurate
from tests.contract.case import Make
from tests.nn.judging import assert_like_stock, randomized

WIDTH = 64
DTYPE = torch.bfloat16


def mlp(device):
    layers = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.RMSNorm(WIDTH, 1e-6)
    return randomized(nn.Sequential(*layers, nn.Linear(WIDTH, WIDTH))).to(device, DTYPE)


def converted(stock):
    ours = copy.deepcopy(stock)
    assert hpc_ops.convert(ours, verbose=False).replaced
    return ours


@pytest.fixture
def x(device):
    return Make(device, DTYPE)(48, WIDTH)


def test_parameters_ties_and_an_earlier_optimizer_are_kept(x, device):
    model = mlp(device)
    model[3].weight = model[1].weight
    stock = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    before = model.state_dict(keep_vars=True)
    hpc_ops.convert(model, verbose=False)
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before)
    assert all(after[name] is before[name] for name in before)
    assert_like_stock(model, stock, x)

    model(x).sum().backward()
    optimizer.step()
    assert torch.equal(model[3].weight, stock[1].weight - model[1].weight.grad)


def test_hooks_still_run(x, device):
    stock = mlp(device)
    stock[0].register_forward_pre_hook(lambda _, inputs: inputs[0].flip(-1))
    stock[1].register_forward_hook(lambda _, inputs, output: output + inputs[0])
    stock[2].register_full_backward_hook(lambda _, gradients, __: (2 * gradients[0],))
    assert_like_stock(converted(stock), stock, x)


class BatchNormWithRelu(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).relu()


def test_a_subclass_keeps_its_own_forward(x, device):
    model = converted(mlp(device).append(BatchNormWithRelu(WIDTH, device=device, dtype=DTYPE)))
    assert type(model[-1]) is BatchNormWithRelu
    assert model(x).min() == 0


def test_weights_loaded_after_a_forward_pass_are_used(x, device):
    ours = converted(mlp(device))
    for assign in (False, True):
        ours(x)
        stock = mlp(device)
        ours.load_state_dict(copy.deepcopy(stock.state_dict()), assign=assign)
        assert_like_stock(ours, stock, x)


def test_a_model_converted_on_the_meta_device_runs_once_it_is_filled(x, device):
    ours, stock = converted(mlp("meta")), mlp(device)
    assert ours(x.to("meta")).shape == x.shape
    ours.to_empty(device=device).load_state_dict(stock.state_dict())
    assert_like_stock(ours, stock, x)


def test_micro_batches_add_up_to_one_batch(x, device):
    labels = Make(device, DTYPE).integers(0, WIDTH, 16)

    def gradients(model, sizes):
        rows = x.detach()[:16].to(model[0].weight.dtype)
        for part, targets in zip(rows.split(sizes), labels.split(sizes), strict=True):
            (F.cross_entropy(model(part), targets, reduction="sum") / 16).backward()
        return [parameter.grad for parameter in model.parameters()]

    stock = mlp(device)
    ours, exact = converted(stock), copy.deepcopy(stock).double()
    assert_accurate(gradients(ours, [3, 13]), gradients(stock, [3, 13]), gradients(exact, [16]))


class LowRankAdapter(nn.Module):
    """As LoRA libraries wrap a layer: its weight shows through, without the adapter's part."""

    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down, self.up = nn.Linear(WIDTH, 4, bias=False), nn.Linear(4, WIDTH, bias=False)

    @property
    def weight(self):
        return self.base.weight

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def test_an_adapter_still_applies(x, device):
    stock = mlp(device)
    stock[1] = LowRankAdapter(stock[1]).to(device, DTYPE)
    assert_like_stock(converted(stock), stock, x)


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight + weight.T


def test_a_parametrization_added_afterwards_applies(x, device):
    stock = mlp(device)
    ours = converted(stock)
    for model in (ours, stock):
        nn.utils.parametrize.register_parametrization(model[1], "weight", Symmetric())
    assert_like_stock(ours, stock, x)


@pytest.fixture
def mesh(device):
    """Of this process alone, which has nothing to send."""
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    yield init_device_mesh(device, (1,))
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_sharding_still_applies(x, device, mesh):
    plain = converted(mlp(device))
    sharded = copy.deepcopy(plain)
    for module in (*sharded, sharded):
        fully_shard(module, mesh=mesh)
    for model in (plain, sharded):
        model(x).square().sum().backward()
    for part, whole in zip(sharded.parameters(), plain.parameters(), strict=True):
        assert isinstance(part, DTensor)
        assert torch.equal(part.grad.to_local(), whole.grad)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant, x, device):
    plain = converted(mlp(device))
    recomputed = copy.deepcopy(plain)
    plain(x).square().sum().backward()
    checkpoint(recomputed, x, use_reentrant=reentrant).square().sum().backward()
    for one, other in zip(plain.parameters(), recomputed.parameters(), strict=True):
        assert torch.equal(one.grad, other.grad)


def test_a_model_compiled_earlier_is_traced_again(x, device):
    graphs = []
    model = mlp(device)
    compiled = torch.compile(model, fullgraph=True, backend=lambda g, _: graphs.append(g.code) or g)
    compiled(x)
    hpc_ops.convert(compiled, verbose=False)
    compiled(x)
    assert [code.count("torch.ops.hpc_ops.") for code in graphs] == [0, 4]


def test_symbolic_tracing(x, device):
    ours = converted(mlp(device))
    assert torch.equal(torch.fx.symbolic_trace(ours)(x), ours(x))
