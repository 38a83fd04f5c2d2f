import copy

import pytest
import torch

import hpc_ops
from hpc_ops import cli
from hpc_ops.gemm.routes.ladder import STEPS
from hpc_ops.runtime import winners

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def few_runs(file):
    with hpc_ops.settings(tuning_runs=2):
        yield


def test_the_winner_is_what_later_calls_run(device):
    x, weight = torch.randn(2, 256, 512, device=device, dtype=torch.bfloat16)
    assert not hpc_ops.plan(hpc_ops.linear, x, weight).tuned
    (result,) = hpc_ops.autotune(hpc_ops.linear, x, weight)
    plan = hpc_ops.plan(hpc_ops.linear, x, weight)
    assert plan.tuned and plan.name == result.winner.plan
    assert not plan.vendor and plan.algorithm not in STEPS
    assert winners.read() == {result.card: {result.problem: result.winner}}


def test_state_ends_as_after_one_call(device):
    def step(norm, x, total):
        hpc_ops.relu(x, inplace=True)
        hpc_ops.dropout(x, 0.5, inplace=True)
        hpc_ops.random.normal_(total)
        hpc_ops.dropout(norm(x), 0.5).square().sum().backward()

    first = hpc_ops.nn.BatchNorm2d(16, device=device), *torch.randn(2, 8, 16, 9, 9, device=device)
    second = copy.deepcopy(first)
    states = []
    for run, (norm, x, total) in ((step, first), (lambda *a: hpc_ops.autotune(step, *a), second)):
        torch.manual_seed(1)
        run(norm, x, total)
        exact = x, total, norm.num_batches_tracked, torch.cuda.get_rng_state()
        states.append((exact, (norm.running_mean, norm.running_var, norm.weight.grad)))
    torch.testing.assert_close(states[0][0], states[1][0], rtol=0, atol=0)
    torch.testing.assert_close(states[0][1], states[1][1])
    (stored,) = winners.read().values()
    assert any("backward" in problem for problem in stored)


def test_nothing_is_tuned_during_capture(device, file):
    x = torch.randn(64, 512, device=device)

    def capture(call):
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            x.neg()
            call()

    hpc_ops.softmax(x, 1)
    with pytest.raises(RuntimeError, match="not during"):
        capture(lambda: hpc_ops.autotune(hpc_ops.softmax, x, 1))
    assert not hpc_ops.autotune(capture, lambda: hpc_ops.softmax(x, 1))
    assert not file.exists()


def test_compiled_code_runs_the_winner(device):
    x = torch.randn(64, 512, device=device)
    compiled = torch.compile(lambda x: hpc_ops.softmax(x, 1), fullgraph=True, backend="aot_eager")
    assert len(hpc_ops.autotune(compiled, x)) == 1
    with hpc_ops.explain() as calls:
        compiled(x)
    assert [plan.tuned for plan in calls] == [True]


def test_the_command_goes_on_after_a_call_that_fails(device, capsys):
    assert cli.main(["tune", "topk:4x8x9", "rms_norm:64x512", "--backward"]) == 1
    assert capsys.readouterr().err.startswith("topk:4x8x9: ")
    assert sum(map(len, winners.read().values())) == 2
