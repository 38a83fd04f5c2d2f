import time
from contextlib import contextmanager

import pytest
import torch

from hpc_ops.profiling import Measurement, Peaks, bytes_in, compare, measure, roofline, timer
from hpc_ops.profiling.clocks import Sample
from hpc_ops.profiling.rotation import copies_to_miss, replicate

X = torch.ones(4)


def test_time_is_per_call():
    result = measure(lambda x: time.sleep(0.002), X, samples=3, sample_ms=10)
    assert len(result.samples_us) == 3
    assert 2000 <= result.host_us <= result.time_us
    assert (result.device, result.memory, result.host_bound) == ("cpu", None, False)


def test_rivals_take_turns_in_rotating_order():
    order = []
    fns = {name: lambda x, name=name: order.append(name) for name in "abc"}
    compare(fns, X, samples=2, sample_ms=1e-9)
    assert "".join(order).endswith("abc" + "bca" + "cab")


def test_a_context_covers_its_own_rival_only():
    active, seen = [], set()

    @contextmanager
    def context():
        active.append(True)
        yield
        active.pop()

    fns = {name: lambda x, name=name: seen.add((name, bool(active))) for name in "ab"}
    compare(fns, X, samples=1, contexts={"a": context})
    assert seen == {("a", True), ("b", False)}


def test_calls_go_round_the_copies():
    pointers = []
    measure(lambda x: pointers.append(x.data_ptr()), X, samples=2, copies=3)
    assert len(set(pointers)) == 3
    assert pointers[3:] == pointers[:-3]


def test_copies_keep_values_layout_and_grad():
    view = torch.randn(9, 40, requires_grad=True)[7:, 1::2].T
    (copy, [scalar]), _ = replicate((view, [2.0]), 2)
    assert torch.equal(copy, view) and scalar == 2.0
    assert copy.stride() == view.stride() and copy.data_ptr() % 64 == view.data_ptr() % 64
    assert copy.is_leaf and copy.requires_grad and copy.data_ptr() != view.data_ptr()


def test_copies_cover_twice_the_cache():
    assert bytes_in((X, [X.expand(8, 4), torch.empty(0, 9), None])) == 32
    assert [copies_to_miss(cache, (X,)) for cache in (0, 1, 80, 1 << 30)] == [1, 2, 11, 512]


@pytest.mark.parametrize(("depth", "host_bound"), [(30, False), (0, True)])
def test_batches_shrink_to_fit_the_launch_queue(monkeypatch, depth, host_bound):
    def queue(fn, batch, device, sleep_us):
        return Sample(50, 900, True) if len(batch) > depth else Sample(2, 10)

    monkeypatch.setattr(timer, "device_sample", queue)
    rival = timer.Rival(int, timer.nullcontext, timer.cycle([()]), X.device, 3, wall=False)
    for _ in range(4):
        rival.take_sample()
    result = rival.result()
    assert (result.host_bound, result.time_us) == (host_bound, 50 if host_bound else 2)


@pytest.mark.parametrize("option", [{"samples": 0}, {"copies": -1}, {"contexts": {"x": None}}])
def test_bad_options_are_named(option):
    with pytest.raises(ValueError, match=f"expected {next(iter(option))}"):
        measure(torch.relu, X, **option)


def test_roofline_takes_the_ceiling_that_binds():
    run = Measurement(100.0, 1.0, (100.0,), False, None, "cpu")
    peaks = Peaks(tflops=800, gbps=3000)
    gemm = roofline(run, flops=4e10, nbytes=1e7, peaks=peaks)
    assert (gemm.tflops, gemm.intensity, gemm.share, gemm.bound) == (400, 4000, 0.5, "compute")
    copy = roofline(run, nbytes=2.4e8, peaks=peaks)
    assert (copy.gbps, copy.floor_us, copy.bound) == (2400, 80, "memory")
    assert roofline(run, nbytes=1e6, dtype=torch.float32).floor_us > 0
    with pytest.raises(ValueError, match="nbytes > 0"):
        roofline(run, nbytes=0, peaks=peaks)
    with pytest.raises(ValueError, match="positive tflops"):
        Peaks(0, 1)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_device_time_leaves_out_the_host():
    def slow_host(x):
        time.sleep(0.001)
        return x + 1

    x = torch.ones(1 << 16, device="cuda")
    results = compare({"slow": slow_host, "sync": lambda x: x.sum().item()}, x, samples=3)
    assert results["slow"].host_us > 1000 and not results["slow"].host_bound
    assert results["slow"].memory.peak_bytes == x.nbytes
    assert results["sync"].host_bound
