"""Values and gradients in eager mode. Every run also has poisoned memory and guarded inputs."""

import inspect
from functools import partial

import pytest
import torch

import hpc_ops
from tests.contract.discovery import for_each_case
from tests.contract.memory import (
    LAYOUTS,
    constant,
    expanded,
    poisoned_allocations,
    same_bits,
    twin,
    with_wild_unit_strides,
)
from tests.contract.trial import Trial, noting, on_kernels, outputs_of, run


@for_each_case("values")
def test_values(case, dtype, device):
    trial = Trial.of(case, device, dtype)
    with on_kernels(case, dtype):
        trial.assert_same_strides(trial.check())
        # Ops skip work that only a backward pass needs, so inference is a path of its own.
        if case.stock:
            with torch.inference_mode(), poisoned_allocations():
                outcome = run(case.ours, trial.call.map(lambda t: twin(t.detach())), case.mutates)
            with noting("inference mode"):
                trial.judge(outcome._replace(values=trial.stock.values | outcome.values))


@for_each_case("layouts")
def test_layouts(case, dtype, device):
    trial = Trial.of(case, device, dtype)
    with on_kernels(case, dtype):
        upstream = trial.check().upstream
        for layout in LAYOUTS:
            variants = {
                f"argument {key}": (trial.call.replace({key: layout(tensor)}), upstream)
                for key, tensor in trial.call.tensors().items()
                if not (layout is expanded and key in case.mutates)
            }
            if upstream:
                moved = {position: layout(gradient) for position, gradient in upstream.items()}
                variants["the incoming gradient"] = (trial.call, moved)
            for name, (call, gradients) in variants.items():
                with noting(f"{name} {layout.__name__}"):
                    judge = Trial(case, call, gradients) if layout is expanded else trial
                    judge.check(call=call, upstream=gradients)
        with noting("wild strides in dimensions of size 1"):
            trial.check(call=trial.call.map(with_wild_unit_strides))
        with noting("the incoming gradient of a sum"):
            Trial(case, trial.call, {key: constant(g) for key, g in upstream.items()}).check()


@for_each_case("memory")
def test_memory(case, dtype, device):
    """A backward pass leaves what it was given and what was saved fit for a second one."""
    trial = Trial.of(case, device, dtype)
    with on_kernels(case, dtype):
        first = trial.check()
        tensors = first.call.tensors()
        leaves = {k: t for k, t in tensors.items() if t.requires_grad and k not in case.mutates}
        if first.upstream and leaves:
            roots = [outputs_of(first.result)[position] for position in first.upstream]
            with poisoned_allocations():
                again = torch.autograd.grad(
                    roots,
                    [*leaves.values()],
                    [*first.upstream.values()],
                    retain_graph=True,
                    allow_unused=True,
                )
            second = {f"gradient of {key}": g for key, g in zip(leaves, again, strict=True)}
            trial.judge(first._replace(values=first.values | second))


@for_each_case("autocast")
def test_autocast(case, dtype, device):
    def under_autocast(function):
        return function and torch.autocast(device, torch.bfloat16)(function)

    # On the CPU, torch widens other ops than on CUDA, which is the policy that ours follow.
    given = {torch.float32, dtype} if device == "cuda" else {torch.float32}
    for given_dtype in sorted(given & set(case.dtypes), key=str) or [dtype]:
        trial = Trial.of(case, device, given_dtype, stock=under_autocast(case.stock))
        with noting(f"{given_dtype} inputs"), on_kernels(case, dtype):
            trial.check(under_autocast(case.ours))


@for_each_case("determinism")
def test_determinism(case, dtype, device):
    trial = Trial.of(case, device, dtype)
    runs = []
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with on_kernels(case, dtype):
            for _ in range(3):
                torch.manual_seed(1)
                runs.append(run(case.ours, trial.call.map(twin), case.mutates, trial.upstream))
            trial.judge(runs[0])
    finally:
        torch.use_deterministic_algorithms(False)
    for later in runs[1:]:
        for name, value in later.values.items():
            assert same_bits(value, runs[0].values[name]), f"{name} changed between runs"


@pytest.mark.gpu
@for_each_case("plans")
def test_plans(case, dtype, device):
    _check_every_plan(case, dtype, device, portable=False)


@pytest.mark.gpu
@for_each_case("portable")
def test_portable(case, dtype, device):
    _check_every_plan(case, dtype, device, portable=True)


def _check_every_plan(case, dtype, device, portable):
    trial = Trial.of(case, device, dtype)
    with on_kernels(case, dtype, portable):
        trial.check()
        for plan in _candidates(case, trial.call.map(lambda tensor: twin(tensor.detach()))):
            if not plan.vendor and plan.algorithm != "none":
                with noting(f"algorithm={plan.name!r}"):
                    trial.check(partial(case.ours, algorithm=plan.name))


def _candidates(case, call):
    parameters = inspect.signature(case.ours).parameters.values()
    takes_it = any(p.name == "algorithm" or p.kind is p.VAR_KEYWORD for p in parameters)
    if not takes_it or "algorithm" in call.kwargs:
        return []
    # hpc_ops.candidates takes only public functions, which it knows by this attribute.
    probe = partial(case.ours)
    probe.algorithms, probe.__name__ = (), case.name
    return hpc_ops.candidates(probe, *call.args, **call.kwargs)
