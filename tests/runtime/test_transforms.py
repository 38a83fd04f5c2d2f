"""A small network on our ops gives stock torch's results under each of torch's transforms."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad, grad
from torch.utils.checkpoint import checkpoint

import hpc_ops
from hpc_ops.profiling.accuracy import assert_accurate, upcast
from tests.contract import Make
from tests.gemm.cases import stock_linear


def ours(x, weight):
    return hpc_ops.rms_norm(hpc_ops.linear(x, weight, activation="silu"), (8,), eps=1e-5)


def stock(x, weight):
    return F.rms_norm(stock_linear(x, weight, activation="silu"), (8,), eps=1e-5)


class Network(torch.nn.Module):
    def forward(self, x, weight):
        return ours(x, weight)


@pytest.fixture
def inputs(device):
    make = Make(device, torch.bfloat16)
    with hpc_ops.settings(strict=False):
        yield make(24, 16), make(8, 16)


def assert_as_stock(use, inputs, network=ours):
    assert_accurate(use(network, *inputs), use(stock, *inputs), use(stock, *map(upcast, inputs)))


def trained(network, x, weight):
    out = network(x, weight)
    return out, *grad(out.sum(), (x, weight))


def per_sample_gradients(network, x, weight):
    gradient = torch.func.grad(lambda row, weight: network(row, weight).sum(), argnums=1)
    return torch.func.vmap(gradient, (0, None))(x, weight)


def jvp(network, x, weight):
    return torch.func.jvp(lambda x: network(x, weight), (x,), (x.flip(0),))


def functionalized(network, x, weight):
    return torch.func.functionalize(network)(x, weight)


def dual_numbers(network, x, weight):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(network(forward_ad.make_dual(x, x.flip(0)), weight))


def gradient_penalty(network, x, weight):
    first = grad(network(x, weight).sum(), (x, weight), create_graph=True)
    return grad(sum(part.square().sum() for part in first), (x, weight))


def batched_gradients(network, x, weight):
    out = network(x.view(2, 12, 16), weight)
    rows = torch.eye(8, device=out.device, dtype=out.dtype)[:, None, None].expand(8, *out.shape)
    return grad(out, (x, weight), rows, is_grads_batched=True)


def checkpointed(network, x, weight):
    return trained(lambda *inputs: checkpoint(network, *inputs, use_reentrant=False), x, weight)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    "use",
    [
        per_sample_gradients,
        jvp,
        functionalized,
        dual_numbers,
        gradient_penalty,
        batched_gradients,
        checkpointed,
    ],
)
def test_eager(use, inputs):
    assert_as_stock(use, inputs)


@pytest.mark.slow
@pytest.mark.parametrize("use", [per_sample_gradients, jvp])
def test_inside_compiled_code(use, inputs):
    torch.compiler.reset()
    inputs = [tensor.detach() for tensor in inputs]
    compiled = torch.compile(
        lambda *inputs: use(ours, *inputs), backend="aot_eager", fullgraph=True
    )
    assert_accurate(compiled(*inputs), use(stock, *inputs), use(stock, *map(upcast, inputs)))


@pytest.mark.slow
def test_one_compilation_serves_every_size(inputs):
    torch.compiler.reset()
    x, weight = inputs
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (24, 3, 1001):
            x = Make(x.device, x.dtype)(rows, 16)
            assert_as_stock(trained, (x, weight), compiled)


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
def test_a_program_exported_for_inference_can_be_saved_resized_and_trained(inputs, strict):
    examples = tuple(tensor.detach() for tensor in inputs)
    shapes = {0: torch.export.Dim("rows")}, None
    program = torch.export.export(Network(), examples, dynamic_shapes=shapes, strict=strict)
    assert "hpc_ops.rms_norm" in str(program.graph)
    assert "hpc_ops.linear" in str(program.graph)
    torch.export.save(program, file := io.BytesIO())
    x, weight = inputs
    assert_as_stock(
        trained, (x[:7].detach().requires_grad_(), weight), torch.export.load(file).module()
    )


def test_backward_notices_an_input_that_was_changed(inputs):
    x, weight = inputs
    out = ours(x, weight)
    weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_the_version_is_part_of_the_compile_caches_key():
    assert f"hpc_ops-{hpc_ops.__version__}" in torch.compiler.config.cache_key_tag
