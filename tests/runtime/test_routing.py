"""Which calls reach the ops, and that those that do not are left to stock torch."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

import hpc_ops
from hpc_ops.runtime import cards


class Tagged(torch.Tensor):
    pass


@pytest.fixture
def x(device):
    return torch.randn(4, 8, device=device)


def norm(x):
    return hpc_ops.rms_norm(x, (8,), eps=1e-5)


def stock_norm(x):
    return F.rms_norm(x, (8,), eps=1e-5)


def ops_of(graph):
    return [node.target.name() for node in graph.graph.nodes if hasattr(node.target, "namespace")]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (torch.Tensor.double, "there is no kernel for torch.float64"),
        (lambda x: x.as_subclass(Tagged), "Tagged is a tensor subclass"),
        (torch._neg_view, "implied and not stored"),
        (lambda x: torch._efficientzerotensor(x.shape, device=x.device), "implied and not stored"),
    ],
)
def test_stock_torch_takes_what_the_kernels_cannot(x, change, reason):
    x = change(x)
    with hpc_ops.settings(strict=False), hpc_ops.explain() as calls:
        out = norm(x)
    assert [call.algorithm for call in calls] == ["reference"] and reason in calls[0].reason
    assert type(out) is type(x) and torch.equal(out, stock_norm(x))
    if x.is_cuda:
        with pytest.raises(hpc_ops.StrictError, match=reason):
            norm(x)


@pytest.mark.filterwarnings("ignore:.*(prototype|beta)")
def test_sparse_and_nested_operands(x):
    with hpc_ops.settings(strict=False), hpc_ops.explain() as calls:
        for sparse in (x.to_sparse(), x.to_sparse_csr()):
            torch.testing.assert_close(hpc_ops.matmul(sparse, x.T), x @ x.T)
        for layout in (torch.strided, torch.jagged):
            nested = torch.nested.nested_tensor([x, x[:2]], layout=layout)
            torch.testing.assert_close(hpc_ops.linear(nested, x).unbind()[1], x[:2] @ x.T)
    assert all("nested" in call.reason.lower() for call in calls) and len(calls) == 4


def test_strict_leaves_other_devices_alone():
    x = torch.randn(4, 8)
    with hpc_ops.settings(strict=True):
        assert torch.equal(norm(x), stock_norm(x))
        assert norm(x.to("meta")).is_meta


def test_a_function_mode_gets_our_function_once(x):
    class Recorder(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    seen = []
    with Recorder():
        out = norm(x)
    assert seen == [hpc_ops.rms_norm] and torch.equal(out, norm(x))


def test_symbolic_tracing_keeps_the_call_whole(x):
    traced = torch.fx.symbolic_trace(norm)
    assert hpc_ops.rms_norm in [node.target for node in traced.graph.nodes]
    assert torch.equal(traced(x), norm(x))


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_tracers_see_the_registered_op(x, mode):
    traced = make_fx(norm, tracing_mode=mode)(x)
    assert ops_of(traced) == ["hpc_ops::rms_norm"]
    assert torch.equal(traced(2 * x), norm(2 * x))


@pytest.mark.filterwarnings("ignore")
def test_jit_trace_sees_the_registered_op(x):
    assert torch.equal(torch.jit.trace(norm, x)(x + 1), norm(x + 1))


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_the_profiler_names_the_op(x):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        norm(x)
    assert "hpc_ops::rms_norm" in [event.name for event in profile.events()]


@pytest.fixture
def card_of(monkeypatch):
    def card_of(capability):
        monkeypatch.setattr(cards, "_capability", lambda device: capability)

    with hpc_ops.settings(strict=False):
        yield card_of


@pytest.mark.parametrize(
    ("capability", "ours"),
    [
        ((7, 5), []),
        *((known, ["rms_norm", "linear"]) for known in ((8, 6), (9, 0), (10, 0), (12, 0))),
    ],
)
def test_kernels_run_from_ampere_on(card_of, capability, ours):
    card_of(capability)
    with FakeTensorMode(), hpc_ops.explain() as calls:
        x = torch.empty(8, 8, device="cuda", dtype=torch.bfloat16)
        hpc_ops.linear(norm(x), x)
    assert {"rms_norm", "linear"} - {call.op for call in calls} == set(ours)


def test_strict_names_the_route_and_the_reason():
    with (
        FakeTensorMode(),
        hpc_ops.settings(strict=True),
        pytest.raises(hpc_ops.StrictError) as error,
    ):
        norm(torch.empty(4, 8, device="cuda", dtype=torch.float64))
    assert str(error.value) == (
        "hpc_ops.rms_norm: `strict` is on, and this call would take the reference route "
        "because there is no kernel for torch.float64"
    )


def test_mixed_devices_are_an_error(x):
    other = torch.ones(8, device="cpu" if x.is_cuda else "meta")
    with hpc_ops.settings(strict=False), pytest.raises(RuntimeError, match="device"):
        hpc_ops.rms_norm(x, (8,), other)


@pytest.mark.gpu
def test_a_registered_op_refuses_a_tensor_on_another_device(x):
    with pytest.raises(RuntimeError, match="expected `weight` to be on cuda:0, got cpu"):
        torch.ops.hpc_ops.linear(
            x.half(), x.half().cpu(), None, None, 1, 1, None, False, None, None
        )


def test_a_call_from_a_new_thread(x):
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(norm, x).result(), norm(x))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_current(x):
    out = norm(x.to("cuda:1"))
    assert (out.get_device(), torch.cuda.current_device()) == (1, 0)
    torch.testing.assert_close(out.to(x.device), norm(x))


def test_a_registered_op_called_directly_keeps_the_dispatchers_services(x):
    op, arguments = torch.ops.hpc_ops.rms_norm.default, (None, None, 1, 1e-5, None)
    assert torch.equal(op(x, *arguments), norm(x))
    assert torch.equal(op(torch._neg_view(x), *arguments), norm(-x))
    assert op(x.requires_grad_(), *arguments).requires_grad


@pytest.mark.gpu
def test_autocast_casts_a_weight_once_for_a_region(x):
    saved, weight = [], torch.randn(16, 8, device=x.device, requires_grad=True)

    def keep(tensor):
        if tensor.numel() == weight.numel():
            saved.append(tensor)
        return tensor

    hooks = torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor)
    with hpc_ops.settings(strict=False), torch.autocast("cuda", torch.bfloat16), hooks:
        for linear in (hpc_ops.linear, hpc_ops.linear, F.linear):
            linear(x.requires_grad_(), weight)
    assert len(saved) == 3 and len({tensor.data_ptr() for tensor in saved}) == 1
