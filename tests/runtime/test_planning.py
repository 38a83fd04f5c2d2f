"""The planner, and what `plan`, `candidates` and `explain` show of it, on a made-up function."""

import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from expecttest import assert_expected_inline

import hpc_ops
from hpc_ops import Plan
from hpc_ops.runtime import cards, routing
from hpc_ops.runtime.planner import Planner
from tests.contract.planning import H100


def propose(card, count):
    if count > 100:
        yield Plan("vendor", "it is large", vendor=True)
    if count > 1000:
        return
    if card.is_hopper:
        yield Plan("tiled", "it fits", 64, workspace_bytes=4 * count)
        yield Plan("tiled", "it fits", 32)
    yield Plan("simple", "it always works")


@pytest.fixture
def scatter(monkeypatch):
    """Fills its argument with a random number, which it draws before it plans."""
    monkeypatch.setattr(cards, "card", lambda device: H100)
    monkeypatch.setattr(routing, "ops_take_cpu_tensors", True)
    planner = Planner("scatter", propose)

    @routing.public(torch.Tensor.uniform_, algorithms=("vendor", "simple", "tiled"))
    def scatter(x, *, algorithm=None):
        value = torch.rand(())
        if x.numel():
            planner(0, algorithm, x.numel())
        return x.fill_(value)

    with hpc_ops.settings(strict=False, portable=False):
        yield scatter


def chosen(function, count, **keywords):
    return hpc_ops.plan(function, torch.ones(count), **keywords).name


def test_plan_computes_nothing_and_draws_nothing(scatter):
    x, state = torch.ones(8), torch.get_rng_state()
    assert hpc_ops.plan(scatter, x) == Plan("tiled", "it fits", 64, 32, op="scatter")
    assert hpc_ops.plan(scatter, x.double()).reason == "there is no kernel for torch.float64"
    assert hpc_ops.plan(scatter, x[:0]).algorithm == "none"
    assert x.eq(1).all() and torch.equal(torch.get_rng_state(), state)
    assert scatter(x).lt(1).all()


def test_every_candidate_can_be_named(scatter):
    names = [plan.name for plan in hpc_ops.candidates(scatter, torch.ones(200))]
    assert names == ["vendor", "tiled:64", "tiled:32", "simple"]
    assert [chosen(scatter, 200, algorithm=name) for name in names] == names
    assert chosen(scatter, 200, algorithm="tiled") == "tiled:64"
    assert hpc_ops.algorithms(scatter) == ["vendor", "simple", "tiled"]


def test_a_remembered_plan_does_not_outlive_its_settings(scatter):
    assert chosen(scatter, 200) == "vendor"
    with hpc_ops.settings(strict=True):
        assert chosen(scatter, 200) == "tiled:64"
        assert chosen(scatter, 200, algorithm="vendor") == "vendor"
        with hpc_ops.settings(portable=True):
            assert chosen(scatter, 200) == "simple"
    assert chosen(scatter, 200) == "vendor"


def test_explain_nests_and_sees_other_threads(scatter):
    with hpc_ops.explain() as outer, ThreadPoolExecutor(1) as pool:
        scatter(torch.ones(8))
        with hpc_ops.explain() as inner:
            pool.submit(scatter, torch.ones(8, device="meta")).result()
            hpc_ops.plan(scatter, torch.ones(8))
    scatter(torch.ones(8))
    assert [plan.name for plan in outer] == ["tiled:64", "reference"]
    assert [*map(str, inner)] == ["scatter: reference (a tensor is on the meta device)"]


def test_a_new_plan_is_logged_once_and_each_call_at_debug(scatter, caplog):
    with caplog.at_level(logging.DEBUG, "hpc_ops"):
        scatter(scatter(torch.ones(8)))
    assert [record.levelname for record in caplog.records] == ["INFO", "DEBUG", "DEBUG"]
    assert caplog.messages[0] == "scatter: tiled:64 (it fits) for (8,)"


def test_messages(scatter):
    def complaint(kind, function, *args, **kwargs):
        with pytest.raises(kind) as caught:
            function(*args, **kwargs)
        return str(caught.value)

    with hpc_ops.settings(strict=True):
        messages = [
            complaint(hpc_ops.StrictError, scatter, torch.ones(2000)),
            complaint(ValueError, scatter, torch.ones(8), algorithm="fast"),
            complaint(ValueError, scatter, torch.ones(8, device="meta"), algorithm=3),
            complaint(ValueError, scatter, torch.ones(8), algorithm="tiled:16"),
            complaint(TypeError, hpc_ops.plan, len, torch.ones(8)),
        ]
    assert_expected_inline(
        "\n".join(messages),
        """\
hpc_ops.scatter: `strict` is on, and this call would take the vendor route because it is large
hpc_ops.scatter: expected `algorithm` to be one of 'vendor', 'simple', 'tiled', got 'fast'
hpc_ops.scatter: expected `algorithm` to be one of 'vendor', 'simple', 'tiled', got 3
hpc_ops.scatter: expected `algorithm` to be one that can run this call ('tiled', 'simple', or a name from hpc_ops.candidates), got 'tiled:16'
hpc_ops: expected one of hpc_ops's functions, got <built-in function len>""",
    )
