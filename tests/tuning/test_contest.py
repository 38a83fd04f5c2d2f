"""Who wins, by a made-up clock."""

from collections import Counter
from itertools import repeat

import pytest
import torch

import hpc_ops
from hpc_ops import Plan
from hpc_ops.cli.workloads import FUNCTIONS, Workload
from hpc_ops.profiling import timer
from hpc_ops.profiling.clocks import Sample
from hpc_ops.runtime import cards
from hpc_ops.runtime.planner import Planner, Question
from hpc_ops.runtime.winners import Winner
from hpc_ops.tuning.contest import find_winner, wins_clearly
from tests.contract.planning import H100


@pytest.fixture
def contest(monkeypatch):
    """A plan's configuration is its time. Gives the winner, and each plan's count of samples."""
    samples = Counter()

    def sample(fn, batch, device, sleep_us=None):
        plan = fn()
        samples[plan.name] += sleep_us is not None
        return Sample(plan.config, 1.0)

    monkeypatch.setattr(cards, "card", lambda device: H100)
    monkeypatch.setattr(timer, "wall_sample", sample)
    monkeypatch.setattr(timer, "device_sample", sample)

    def contest(*plans, strict=False):
        planner = Planner("made_up", lambda card: plans)

        def call():
            plan = planner(0, None)
            if plan.workspace_bytes:
                raise torch.OutOfMemoryError
            return plan

        with hpc_ops.settings(strict=strict, portable=False), hpc_ops.explain() as calls:
            winner = find_winner(call, repeat(()), Question(planner, 0, (), strict, False), runs=5)
        assert not calls
        return winner, dict(samples)

    return contest


def plan(algorithm, time, **fields):
    return Plan(algorithm, "", time, **fields)


def test_only_the_leaders_and_the_untuned_plan_are_timed_again(contest):
    winner, samples = contest(plan("a", 20), plan("a", 15), plan("b", 10), plan("b", 11))
    assert winner == Winner("b:10", 10, "a:20", 20)
    assert samples == {"a:20": 6, "a:15": 1, "b:10": 6, "b:11": 6}


def test_a_hopeless_algorithm_is_dropped(contest):
    _, samples = contest(plan("a", 10), *(plan("b", time) for time in range(50, 60)), plan("c", 90))
    assert list(samples) == ["a:10", "b:50", "b:51", "b:52", "c:90"]


def test_plans_that_cannot_run_do_not_win(contest):
    barred = plan("v", 1, vendor=True), plan("r", 1, on_request=True)
    assert contest(*barred, plan("a", 10), strict=True) == (None, {})
    winner, _ = contest(*barred, plan("a", 10), plan("m", 1, workspace_bytes=1), strict=True)
    assert winner.plan == "a:10"


def test_a_rival_must_gain_more_than_noise(contest):
    assert contest(plan("a", 100), plan("b", 99))[0].plan == "a:100"
    assert wins_clearly([95, 105, 85, 95, 190], [100, 110, 90, 100, 100])
    assert not wins_clearly([95, 80, 110, 85, 105], [100] * 5)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_each_function_of_the_command_runs(device, function):
    workload = Workload.parse(
        f"{function}:" + "x".join("8" * len(FUNCTIONS[function][0].split("x")))
    )
    with hpc_ops.explain() as calls:
        workload.run(torch.device(device), torch.bfloat16, backward=True)
    assert "reference" not in {plan.algorithm for plan in calls}


def test_fn_is_called_once_with_its_arguments(device):
    seen = []
    report = hpc_ops.autotune(lambda *args, **kwargs: seen.append((args, kwargs)), 1, fn=2)
    assert seen == [((1,), {"fn": 2})] and not report
