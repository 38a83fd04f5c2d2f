"""Judges a module by the error that its stock twin makes against double precision."""

import copy

import torch

from hpc_ops.profiling.accuracy import assert_accurate, upcast
from tests.contract.case import Call, Make
from tests.contract.trial import outputs_of


def randomized(module):
    """With no parameter left at ones or zeros, which would hide its being ignored."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(torch.randn_like(parameter) / 8)
    return module


def assert_like_stock(ours, stock, /, *args, **kwargs):
    """Outputs, buffers, and the gradients of inputs and parameters, for modules of equal state."""
    call = Call(*args, **kwargs)
    exact = copy.deepcopy(stock).double()
    expected = _results(stock, call)
    assert_accurate(_results(ours, call), expected, _results(exact, call.map(upcast)))


def _results(module, call):
    outputs = outputs_of(module(*call.args, **call.kwargs))
    leaves = [t for t in (*call.tensors().values(), *module.parameters()) if t.requires_grad]
    roots = [output for output in outputs if output.requires_grad]
    # Rounded to bf16, so that they are the same numbers in every dtype.
    upstream = [
        Make(root.device, torch.bfloat16, seed)(*root.shape).detach().to(root.dtype)
        for seed, root in enumerate(roots, 100)
    ]
    gradients = torch.autograd.grad(roots, leaves, upstream, allow_unused=True) if roots else ()
    return [*outputs, *module.buffers(), *gradients]
