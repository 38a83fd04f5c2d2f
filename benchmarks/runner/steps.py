"""Turns a case into steps: functions of the same arguments that give outputs, then gradients."""

from collections.abc import Collection

import torch
from torch import Tensor

from benchmarks.runner.case import Args, Case, Function
from hpc_ops.profiling.rotation import tensors_in


def make_args(case: Case, device: torch.device) -> Args:
    """The case's inputs; with a backward pass, a last argument holds the upstream gradients."""
    torch.manual_seed(0)
    with device:
        inputs = case.inputs()
    if not case.backward:
        return inputs
    if case.upstream:
        return (*inputs, case.upstream(inputs))
    with torch.no_grad():
        outputs = tensors_in(case.stock(*inputs))
    return (*inputs, [torch.randn_like(t) for t in outputs if t.is_floating_point()])


def plain_step(case: Case, fn: Function) -> Function:
    """`fn`, followed by its backward pass if the case has one."""
    if not case.backward:
        return fn

    def step(*args: object) -> tuple[object, ...]:
        *inputs, upstream = args
        result = fn(*inputs)
        outputs = [result] if isinstance(result, Tensor) else result
        sources = [t for t in inputs if isinstance(t, Tensor) and t.requires_grad]
        roots = [t for t in outputs if t.is_floating_point()]
        return (*outputs, *torch.autograd.grad(roots, sources, upstream))  # type: ignore[arg-type]

    return step


def interface_step(case: Case, fn: Function) -> Function:
    """The step of `fn`, reached through the case's interface."""
    step = plain_step(case, _compiled(fn) if case.interface == "compile" else fn)
    return _replayed(step) if case.interface == "graph" else step


def peer_steps(case: Case, wanted: Collection[str] | None) -> dict[str, Function]:
    """The steps of the `wanted` peers, or of all of them."""
    # Each case would count as a recompilation of the last one, up to Dynamo's limit.
    torch.compiler.reset()
    steps = {"eager" if case.clock == "device" else "stock": interface_step(case, case.stock)}
    if case.clock == "device" and (wanted is None or "compile" in wanted):
        steps["compile"] = plain_step(case, _compiled(case.stock))
    for name, fn in case.peers.items():
        if wanted is None or name in wanted:
            steps[name] = interface_step(case, fn)
    return steps


def _compiled(fn: Function) -> Function:
    # With fullgraph, a graph break or the recompile limit is an error, not a silent eager run.
    return torch.compile(lambda *inputs: fn(*inputs), fullgraph=True, dynamic=False)


def _replayed(step: Function) -> Function:
    """Captures `step` on its first arguments; each call replays on those."""
    graph = torch.cuda.CUDAGraph()
    results: list[Tensor] = []

    def replay(*args: object) -> list[Tensor]:
        if not results:
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            # New leaves: a gradient accumulator made on another stream would break the capture.
            leaves = [
                a.detach().requires_grad_(a.requires_grad) if isinstance(a, Tensor) else a
                for a in args
            ]
            with torch.cuda.stream(stream):
                step(*leaves)  # libraries set up their workspaces outside the capture
            with torch.cuda.graph(graph, stream=stream):
                results.extend(t.detach() for t in tensors_in(step(*leaves)))
        graph.replay()
        return results

    return replay
