from functools import partial
from itertools import product

import pytest
import torch
from expecttest import assert_expected_inline
from hypothesis import given
from hypothesis import strategies as st

import hpc_ops
from hpc_ops.channel_norm import ops
from hpc_ops.channel_norm.planning import coarse, propose
from hpc_ops.channel_norm.tiling import BACKWARD, FORWARD, Problem
from hpc_ops.channel_norm.view import View
from hpc_ops.runtime.planner import Planner
from tests.channel_norm import cases
from tests.channel_norm.cases import batch_norm_call, group_norm_call
from tests.contract.planning import CARDS, H100, assert_plans_fit
from tests.contract.trial import Trial, noting

sizes = st.integers(1, 9) | st.integers(1, 300) | st.integers(1, 20000)


@st.composite
def views(draw):
    samples, group, groups, pixels = (draw(sizes) for _ in range(4))
    channels = group * min(groups, 33)
    runs, width = draw(st.sampled_from([(1, pixels), (pixels, 1)]))
    if draw(st.booleans()):
        return View(1, samples * runs, channels, width, 1)
    return View(min(samples, 300), runs, channels, width, group)


@given(views(), st.sampled_from([2, 4]), st.sampled_from(CARDS))
def test_a_tiling_of_the_coarse_view_suits_the_real_one(view, itemsize, card):
    algorithms = []
    for kernel in (FORWARD, BACKWARD):
        problem = Problem(view, itemsize, kernel, True, False)
        plans = propose(card, problem._replace(view=coarse(view)))
        algorithms.append({plan.algorithm for plan in plans})
        for tiling in (plan.config for plan in plans):
            assert tiling.threads <= 512
            assert tiling.ring >= min(problem.steps(tiling), kernel.ahead)
            assert view.runs % tiling.fold == 0
            if tiling.fused:
                assert tiling.channels % view.group == 0
                assert tiling.parts in card.cluster_sizes
            if tiling.by_columns:
                assert tiling.lanes * problem.pack >= tiling.channels * view.width * tiling.fold
                leap = tiling.depth * tiling.fold * view.channels * view.width
                assert leap % problem.pack == 0 or problem.steps(tiling) == 1
    assert "split" in algorithms[0]
    assert algorithms[0] == algorithms[1], "backward inherits the algorithm"


def test_plans_fit_every_card():
    views = View(1, 6272, 2048, 1, 1), View(1, 2, 1001, 49, 1), View(2, 9, 4096, 1, 4096)
    options = product(views, (2, 4), (FORWARD, BACKWARD), (False, True), (False, True))
    assert_plans_fit(Planner("", propose), [(Problem(*problem),) for problem in options])


def test_an_input_past_the_limits_is_refused():
    with pytest.raises(RuntimeError, match=r"under 2\^30 pixels"):
        propose(H100, Problem(View(1, 2**31, 1, 1, 1), 2, FORWARD, False, False))


def test_choices_on_an_h100():
    views = {
        "BatchNorm, large, channels last": View(1, 128 * 56 * 56, 256, 1, 1),
        "BatchNorm, large": View(1, 128, 256, 56 * 56, 1),
        "BatchNorm, 7x7": View(1, 128, 2048, 49, 1),
        "BatchNorm, RGB, channels last": View(1, 32 * 224 * 224, 3, 1, 1),
        "GroupNorm, channels last": View(16, 64 * 64, 320, 1, 10),
    }
    lines = [
        f"{name}: {propose(H100, Problem(coarse(view), 2, FORWARD, False, False))[0].name}"
        for name, view in views.items()
    ]
    assert_expected_inline(
        "\n".join(lines),
        """\
BatchNorm, large, channels last: split:columns,128c32d66p8r
BatchNorm, large: fused:runs,1c512d4p25r
BatchNorm, 7x7: fused:columns,16c5d1p22r
BatchNorm, RGB, channels last: split:folded,3c42d462p8r
GroupNorm, channels last: fused:columns,160c25d4p21r""",
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        cases.batch_norm(
            "last", batch_norm_call((7, 24, 30, 31), True, residual=True, activation="silu")
        ),
        cases.batch_norm("folded", batch_norm_call((8, 6, 33, 31), True)),
        cases.batch_norm("narrow", batch_norm_call((300, 16, 7, 7), activation="silu")),
        cases.batch_norm("eval", batch_norm_call((9, 6, 33, 33), training=False), ()),
        cases.group_norm("last_odd", group_norm_call((2, 30, 67, 67), 3, True)),
        cases.group_norm(
            "first", group_norm_call((3, 20, 96, 96), 2, residual=True, activation="silu")
        ),
    ],
    ids=lambda case: case.name,
)
def test_every_plan_of_both_passes_on_inputs_that_outgrow_the_ring(case, device, monkeypatch):
    """The contract suite varies only the forward plan."""
    trial = Trial.of(case, device, torch.bfloat16)
    run_backward, calls, forced = ops.channel_norm_backward.in_backward, [], [None]

    def in_backward(*args):
        calls.append(args[:-1])
        return run_backward(*args[:-1], forced[0])

    monkeypatch.setattr(ops.channel_norm_backward, "in_backward", in_backward)
    trial.check()
    probe = partial(run_backward, *calls[0], None)
    probe.algorithms = ()
    with torch.no_grad():
        backward = hpc_ops.candidates(probe)
    forward = hpc_ops.candidates(case.ours, *trial.call.args, **trial.call.kwargs)
    for turn in range(max(len(forward), len(backward))):
        name, forced[0] = (plans[turn % len(plans)].name for plans in (forward, backward))
        with noting(f"{name}, then {forced[0]}"):
            trial.check(partial(case.ours, algorithm=name))
