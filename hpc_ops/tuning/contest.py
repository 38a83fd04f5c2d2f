"""Finds the fastest of one problem's plans, by timing the call that posed it with each."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from statistics import median
from typing import Any

import torch

from hpc_ops.profiling.timer import Rival, take_turns
from hpc_ops.runtime import plans
from hpc_ops.runtime.planner import Question
from hpc_ops.runtime.plans import Plan
from hpc_ops.runtime.winners import Winner

_SAMPLE_MS = 1.0
# By one sample of each plan, those within this ratio of the best go on to the final.
_FINAL_RATIO, _FINALISTS = 1.15, 4
# An algorithm whose plans have been this slow this often has no more of them tried.
_HOPELESS_RATIO, _HOPELESS_PLANS = 3.0, 3
# A smaller gain than this share of the time does not repeat from one process to the next.
_LEAST_GAIN = 0.02


def find_winner(
    call: Callable[..., object], inputs: Iterator[tuple[Any, ...]], question: Question, runs: int
) -> Winner | None:
    """`call(*next(inputs))` asks the question. There is no winner where there is one plan."""
    untuned, *others = filter(question.allows, question.rivals())
    if not others:
        return None
    enter = partial(_rival, call, inputs, question)
    rivals = {untuned.name: enter(untuned)}
    best = rivals[untuned.name].last.time_us
    hopeless: Counter[str] = Counter()
    for plan in others:
        if hopeless[plan.algorithm] < _HOPELESS_PLANS:
            with suppress(torch.OutOfMemoryError):
                rivals[plan.name] = rival = enter(plan)
                best = min(best, rival.last.time_us)
                hopeless[plan.algorithm] += rival.last.time_us > _HOPELESS_RATIO * best

    ranked = sorted(rivals, key=lambda name: rivals[name].last.time_us)
    close = [name for name in ranked if rivals[name].last.time_us <= _FINAL_RATIO * best]
    final = {name: rivals[name] for name in (untuned.name, *close[:_FINALISTS])}
    take_turns(list(final.values()), runs)
    times = {name: rival.result().samples_us for name, rival in final.items()}
    clear = [name for name in times if wins_clearly(times[name], times[untuned.name])]
    winner = min(clear, key=lambda name: median(times[name]), default=untuned.name)
    us, untuned_us = (round(median(times[name]), 2) for name in (winner, untuned.name))
    return Winner(winner, us, untuned.name, untuned_us)


def wins_clearly(challenger: Sequence[float], holder: Sequence[float]) -> bool:
    """Whether the gain is more than noise. The samples were taken in turns, and so form pairs."""
    gains = [held - challenged for challenged, held in zip(challenger, holder, strict=True)]
    gain = median(gains)
    scatter = median(abs(one - gain) for one in gains)
    return gain > max(2 * scatter, _LEAST_GAIN * median(holder))


def _rival(
    call: Callable[..., object], inputs: Iterator[tuple[Any, ...]], question: Question, plan: Plan
) -> Rival:
    """The call under this plan, after its first sample."""
    context = partial(plans.refereed, lambda asked, chosen: plan if asked == question else chosen)
    device = torch.device("cuda", question.device)
    rival = Rival(call, context, inputs, device, _SAMPLE_MS, wall=False, is_brief=True)
    rival.take_sample()
    return rival
