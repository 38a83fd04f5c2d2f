from dataclasses import replace

import pytest
import torch

import hpc_ops
from benchmarks import gemm, interfaces, reduction
from benchmarks.runner.case import Case, cases_of, families, randn
from benchmarks.runner.run import Options, run_case
from hpc_ops.profiling import Peaks

RELU = Case("relu", randn("fp32", (8, 16), grad=True), torch.relu, torch.relu)


def run(case, peers=(), untuned=False, device="cpu"):
    options = Options(torch.device(device), Peaks(1, 1), peers, samples=1, sample_ms=0.1)
    return run_case("test", case, untuned, options)


def fail(x):
    raise RuntimeError("broken\nsecond line")


def test_families_are_the_modules_beside_the_runner():
    assert {"gemm", "reduction", "host", "interfaces"} <= set(families())
    for family in families():
        names = [case.name for untuned in (False, True) for case in cases_of(family, untuned)]
        assert names and len(names) == len(set(names))
        assert not any(case.target for case in cases_of(family, untuned=True))


@pytest.mark.parametrize(
    "case",
    [
        gemm.linear(16, 24, 32, backward=True),
        gemm.linear_gelu(16, 24, 32),
        gemm.matmul("TN", 16, 24, 32, batch=2),
        reduction.norm("layer_norm", 8, 33, dtype="fp32", backward=True),
        reduction.add_norm("rms_norm", 8, 32, backward=True),
        reduction.add_norm("layer_norm", 8, 32, backward=False),
    ],
    ids=lambda case: case.name,
)
def test_small_cases_of_the_families_run(case):
    row = run(case, peers=["cublaslt"])
    assert (row.error, row.notes) == (None, [])
    assert set(row.times_us) == {"ours", "eager", *case.peers} - {"liger"}
    assert row.ratio > 0 and row.roofline["share"] > 0


@pytest.mark.parametrize(
    "interface",
    [
        "module",
        pytest.param("compile", marks=[pytest.mark.gpu, pytest.mark.slow]),
        pytest.param("graph", marks=pytest.mark.gpu),
    ],
)
def test_interfaces_run_forward_and_backward(interface):
    device = "cpu" if interface == "module" else "cuda"
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    cases = interfaces.through_each(reduction.norm("rms_norm", 8, 64, backward=True), "RMSNorm", 64)
    row = run(next(case for case in cases if case.name.endswith(interface)), device=device)
    assert (row.error, set(row.times_us)) == (None, {"ours", "stock"})


@pytest.mark.parametrize(("backward", "passes"), [(False, 2), (True, 5)])
def test_the_floor_counts_each_pass_over_memory(backward, passes):
    row = run(replace(RELU, backward=backward))
    assert row.roofline["floor_us"] == pytest.approx(passes * 8 * 16 * 4 / 1e3)


def test_a_wrong_gradient_fails_before_timing():
    case = replace(RELU, ours=lambda x: x.relu().detach() + (x - x.detach()))
    assert run(case).error is None
    row = run(replace(case, backward=True))
    assert "ours[1]: expected the largest error" in row.error and not row.times_us


def test_a_case_can_bring_its_own_check():
    seen = []
    row = run(replace(RELU, ours=torch.rand_like, check=lambda results, args: seen.extend(results)))
    assert row.error is None and seen[0].shape == (8, 16)


def test_a_failing_peer_is_only_a_note():
    row = run(replace(RELU, peers={"other": fail}), peers=["other"])
    assert (row.error, row.notes) == (None, ["other failed: RuntimeError: broken"])
    assert set(row.times_us) == {"ours", "eager"}


def test_only_untuned_rows_may_lack_a_kernel():
    def vendor_only(x):
        if hpc_ops.current_settings().strict:
            raise hpc_ops.StrictError("no kernel")
        return x.relu()

    case = replace(RELU, ours=vendor_only)
    assert run(case).error == "StrictError: no kernel"
    assert set(run(case, untuned=True).times_us) == {"default", "eager"}


def test_the_default_route_is_timed_where_it_differs():
    def two_routes(x):
        if not hpc_ops.current_settings().strict:
            hpc_ops.linear(x, x)
        return x.relu()

    assert set(run(replace(RELU, ours=two_routes)).times_us) == {"ours", "default", "eager"}
