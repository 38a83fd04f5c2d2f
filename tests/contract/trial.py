"""Runs a case forward and backward, and judges what came out."""

from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import hpc_ops
from hpc_ops.profiling.accuracy import assert_accurate, upcast
from tests.contract.case import Call, Make
from tests.contract.memory import poisoned_allocations, same_bits, storage_bytes, twin


class Outcome(NamedTuple):
    result: Any
    # As the function received it, so with any mutation.
    call: Call
    # By the output's position.
    upstream: dict[int, Tensor]
    # Every output, mutated argument and gradient, by a name fit for a message.
    values: dict[str, Tensor | None]


def outputs_of(result):
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def run(function, call, mutates=(), upstream=None):
    """Calls the function on these very tensors, and differentiates it."""
    leaves = {key: tensor for key, tensor in call.tensors().items() if tensor.requires_grad}
    # Autograd lets no leaf be written, so a mutated one is passed as a copy that leads back to it.
    written = {key: leaves[key] for key in mutates if key in leaves}
    call = call.replace({key: _twin_in_graph(leaf) for key, leaf in written.items()})
    result = function(*call.args, **call.kwargs)
    outputs = outputs_of(result)
    values = {f"output {position}": output for position, output in enumerate(outputs)}
    values |= {f"mutated argument {key}": call.tensors()[key] for key in mutates}
    if upstream is None:
        upstream = {
            position: Make(output.device, output.dtype, 100 + position)(*output.shape).detach()
            for position, output in enumerate(outputs)
            if output is not None and output.requires_grad
        }
    if upstream:
        roots = [outputs[position] for position in upstream]
        gradients = torch.autograd.grad(
            roots, [*leaves.values()], [*upstream.values()], retain_graph=True, allow_unused=True
        )
        values |= {f"gradient of {key}": g for key, g in zip(leaves, gradients, strict=True)}
    return Outcome(result, call, upstream, values)


def _twin_in_graph(leaf):
    return twin(leaf).detach().copy_(leaf)


class Trial:
    """One set of inputs, with stock torch's answers, against which any number of runs is judged."""

    def __init__(self, case, call, upstream=None, stock=None):
        self.case, self.call, self.upstream = case, call, upstream
        self.stock = self.exact = None
        self._accepted = {}
        if case.stock:
            self.stock = run(stock or case.stock, call.map(twin), case.mutates, upstream)
            self.upstream = self.stock.upstream
            wide = {position: upcast(gradient) for position, gradient in self.upstream.items()}
            self.exact = run(case.exact or case.stock, call.map(upcast), case.mutates, wide)

    @classmethod
    def of(cls, case, device, dtype, seed=0, **options):
        return cls(case, case.inputs(Make(device, dtype, seed)).map(twin), **options)

    def check(self, function=None, call=None, upstream=None, poison=True):
        """Runs ours, on the same values in another layout if given, and judges it."""
        before, upstream = call or self.call, upstream or self.upstream
        call = before.map(twin)
        given = upstream and {position: twin(gradient) for position, gradient in upstream.items()}
        with poisoned_allocations() if poison else nullcontext():
            outcome = run(function or self.case.ours, call, self.case.mutates, given)
        self.judge(outcome)
        for key, tensor in outcome.call.tensors().items():
            expected = before.tensors()[key].detach()
            if key in self.case.mutates:
                expected = twin(expected).copy_(tensor.detach())
            _assert_intact(tensor, expected, f"argument {key}")
        for position in given or ():
            _assert_intact(given[position], upstream[position], f"incoming gradient {position}")
        return outcome

    def judge(self, outcome):
        if self.case.holds:
            self.case.holds(outcome.result, *outcome.call.args, **outcome.call.kwargs)
        if self.stock is None:
            return
        assert outcome.values.keys() == self.stock.values.keys()
        for name, value in outcome.values.items():
            # Most layouts and plans give the same bits, and comparing those is far cheaper.
            known = self._accepted.get(name)
            if not (_same_type(value, known) and same_bits(value, known)):
                assert_accurate(value, self.stock.values[name], self.exact.values[name], name)
                self._accepted[name] = None if value is None else value.detach().clone()

    def assert_same_strides(self, outcome):
        if self.stock is None or not self.case.same_strides:
            return
        pairs = zip(outputs_of(outcome.result), outputs_of(self.stock.result), strict=True)
        for ours, stock in pairs:
            if ours is not None and ours.numel():
                assert _telling_strides(ours) == _telling_strides(stock), "strides unlike stock's"


def _same_type(a, b):
    return a is not None and b is not None and (a.shape, a.dtype) == (b.shape, b.dtype)


def _assert_intact(tensor, expected, name):
    is_intact = torch.equal(storage_bytes(tensor), storage_bytes(expected))
    assert is_intact, f"{name}, or the memory around it, was written"


def _telling_strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


class OpRecorder(TorchDispatchMode):
    """Keeps the arguments of the first call to each of our ops, those of backward included."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "hpc_ops" and op not in self.calls:
            has_gradient = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "Autograd")
            copy = twin if has_gradient else lambda tensor: twin(tensor.detach())
            self.calls[op] = tree_map_only(torch.Tensor, copy, args)
        return op(*args, **(kwargs or {}))


@contextmanager
def on_kernels(case, dtype, portable=False):
    """Fails if a call leaves our ops, unless the case allows it. `strict` ignores CPU tensors."""
    strict = not case.may_leave_kernels(dtype, portable)
    with hpc_ops.settings(strict=strict, portable=portable), hpc_ops.explain() as calls:
        yield
    if strict:
        assert not [str(plan) for plan in calls if plan.algorithm == "reference"]


@contextmanager
def noting(what):
    """Says in a failure which turn of a loop it came from."""
    try:
        yield
    except Exception as error:
        error.add_note(f"with {what}")
        raise
