import copy

import pytest
import torch
from expecttest import assert_expected_inline

import hpc_ops
from hpc_ops.profiling.accuracy import assert_accurate
from tests.channel_norm.cases import image
from tests.contract.case import Make


def _rivals(name, device, *args, **options):
    """Ours, made as `convert` makes it; stock; and stock in fp64."""
    stock = getattr(torch.nn, name)(*args, device=device, dtype=torch.float16, **options)
    for parameter in stock.parameters():
        torch.nn.init.normal_(parameter)
    ours = copy.deepcopy(stock)
    ours.__class__ = getattr(hpc_ops.nn, name)
    return ours, stock, copy.deepcopy(stock).double()


def _step(module, x, dtype):
    x = x.detach().to(dtype).requires_grad_()
    out = module(x)
    gradients = torch.autograd.grad(out, [x, *module.parameters()], x.detach().flip(1))
    return [out, *gradients, *module.buffers()]


def _assert_alike(rivals, x):
    dtypes = torch.float16, torch.float16, torch.float64
    assert_accurate(*(_step(m, x, dtype) for m, dtype in zip(rivals, dtypes, strict=True)))


@pytest.mark.parametrize(
    "options",
    [{}, {"momentum": None}, {"momentum": 1.0}, {"affine": False}, {"track_running_stats": False}],
    ids=str,
)
@pytest.mark.parametrize(
    ("name", "shape"),
    [("BatchNorm1d", (33, 48)), ("BatchNorm1d", (5, 48, 9)), ("BatchNorm2d", (4, 48, 5, 3))],
)
def test_batch_norm_trains_and_then_evaluates_as_torch_does(name, shape, options, device):
    rivals, make = _rivals(name, device, 48, **options), Make(device, torch.float16)
    for training in (True, True, True, False):
        _assert_alike([module.train(training) for module in rivals], image(make, shape))


def test_buffers_stay_still_once_tracking_is_switched_off(device):
    ours = hpc_ops.nn.BatchNorm1d(4, device=device)
    ours.track_running_stats = False
    ours(torch.randn(6, 4, device=device))
    assert [buffer.sum().item() for buffer in ours.buffers()] == [0, 4, 0]


@pytest.mark.parametrize("affine", [True, False])
def test_group_norm(affine, device):
    x = image(Make(device, torch.float16), (3, 48, 5, 7))
    _assert_alike(_rivals("GroupNorm", device, 4, 48, affine=affine), x)


@pytest.mark.parametrize(("name", "args"), [("BatchNorm2d", (8,)), ("GroupNorm", (2, 8))])
def test_residual_and_activation(name, args, device):
    ours = getattr(hpc_ops.nn, name)(*args, device=device, activation="relu")
    stock = getattr(torch.nn, name)(*args, device=device)
    ours.load_state_dict(stock.state_dict())
    x, residual = torch.randn(2, 3, 8, 4, 4, device=device)
    torch.testing.assert_close(ours(x, residual=residual), (stock(x) + residual).relu())


@pytest.mark.slow
def test_a_compiled_module_keeps_its_running_statistics(device):
    ours, *others = _rivals("BatchNorm2d", device, 48)
    torch.compiler.reset()
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    make = Make(device, torch.float16)
    for batch in (2, 3, 4):
        _assert_alike([compiled, *others], image(make, (batch, 48, 5, 3)))


def test_repr_and_refusals():
    assert_expected_inline(
        repr(hpc_ops.nn.GroupNorm(2, 8, activation="silu")).rpartition(", ")[2],
        """activation='silu')""",
    )
    with pytest.raises(ValueError, match=r"nn\.BatchNorm2d: expected `activation`"):
        hpc_ops.nn.BatchNorm2d(8, activation="tanh")
    with pytest.raises(ValueError, match="expected 4D input"):
        hpc_ops.nn.BatchNorm2d(8)(torch.zeros(2, 8))
