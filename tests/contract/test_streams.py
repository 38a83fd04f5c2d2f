"""Ops launch on the current stream, never wait for the host, and keep no state between calls."""

from functools import cache

import pytest
import torch

from tests.contract.discovery import for_each_case
from tests.contract.memory import storage_bytes, twin
from tests.contract.trial import Trial, on_kernels, run

pytestmark = pytest.mark.gpu

_DELAY_CYCLES = 2_000_000


@cache
def _side_stream():
    return torch.cuda.Stream()


@pytest.fixture
def side_stream():
    torch.cuda.synchronize()
    with torch.cuda.stream(_side_stream()):
        yield
    torch.cuda.synchronize()


def _refill(call, source):
    for key, tensor in call.tensors().items():
        storage_bytes(tensor).copy_(storage_bytes(source.tensors()[key]))


@for_each_case("graph")
def test_graph(case, dtype, device, side_stream):
    captured, replayed = (Trial.of(case, device, dtype, seed) for seed in (0, 1))
    with on_kernels(case, dtype):
        upstream = captured.check().upstream
        call = captured.call.map(twin)
        # torch.cuda.graph would also empty the allocator's cache, which is slow.
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        try:
            outcome = run(case.ours, call, case.mutates, upstream)
        finally:
            graph.capture_end()
        for trial in (captured, replayed):
            _refill(call, trial.call)
            graph.replay()
            trial.judge(outcome)


@for_each_case("stream")
def test_stream(case, dtype, device, side_stream):
    """The inputs arrive late, so a kernel on any other stream would read the old ones."""
    old, new = (Trial.of(case, device, dtype, seed) for seed in (0, 1))
    call = old.call.map(twin)
    with on_kernels(case, dtype):
        upstream = old.check().upstream
        torch.cuda._sleep(_DELAY_CYCLES)
        _refill(call, new.call)
        new.judge(run(case.ours, call, case.mutates, upstream))
