"""Runs a function once, and stops at each of our ops to tune the choices that it makes."""

from collections.abc import Callable, Iterator
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hpc_ops.profiling.rotation import (
    bytes_in,
    copies_to_miss,
    copy_of,
    l2_bytes,
    replicate,
    tensors_in,
)
from hpc_ops.runtime import cards, config, plans, winners
from hpc_ops.runtime.errors import bad_argument
from hpc_ops.runtime.planner import Question
from hpc_ops.runtime.plans import Plan
from hpc_ops.runtime.winners import Winner
from hpc_ops.tuning.contest import find_winner

_MOST_COPIES = 128


class Result(NamedTuple):
    card: str
    problem: str
    winner: Winner

    def __str__(self) -> str:
        plan, us, untuned_plan, untuned_us = self.winner
        before = "as untuned" if plan == untuned_plan else f"was {untuned_plan} at {untuned_us} us"
        return f"{self.problem}\n    {plan} at {us} us, {before}"


class Report(list[Result]):
    """A result for each problem that had more than one plan."""

    def __str__(self) -> str:
        return "\n".join(map(str, self)) or "No call had a choice of plans on a GPU."


def autotune(fn: Callable[..., object], /, *args: Any, **kwargs: Any) -> Report:
    """Calls `fn(*args, **kwargs)` once, times the plans of each op in it, and stores the winners.

    Backward ops are tuned if `fn` runs them. The timed calls write only to copies, so tensors,
    gradients and generators end as that one call leaves them.
    """
    if not callable(fn):
        raise bad_argument("autotune", "fn", "be callable", type(fn).__name__, TypeError)
    config.refuse_while_compiling("autotune")
    if _is_capturing():
        raise RuntimeError("hpc_ops.autotune: use it before a CUDA graph is captured, not during")
    winners.check_writable()
    with torch.compiler.set_stance("force_eager"), _Session() as session:
        fn(*args, **kwargs)
    return session.report


class _Session(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.report = Report()
        self._asked: set[Question] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "hpc_ops" and not _is_capturing():
            self._tune(op, args)
        return op(*args, **(kwargs or {}))

    def _tune(self, op: Any, args: tuple[Any, ...]) -> None:
        devices = {tensor.device for tensor in tensors_in(args)}
        inputs = _trial_inputs(op, args)
        with torch.random.fork_rng([device for device in devices if device.type == "cuda"]):
            for question in _questions(op, _with_written_copied(op, args)):
                if question in self._asked:
                    continue
                self._asked.add(question)
                if winner := find_winner(op, inputs, question, config.current.tuning_runs):
                    result = Result(cards.name(question.device), question.key(), winner)
                    winners.add({result.card: {result.problem: winner}})
                    self.report.append(result)


def _questions(op: Any, args: tuple[Any, ...]) -> list[Question]:
    """What the op asks of planners. One that is made of other ops asks several things."""
    asked = []

    def note(question: Question, chosen: Plan) -> Plan:
        asked.append(question)
        return chosen

    with plans.refereed(note):
        op(*args)
    return asked


def _trial_inputs(op: Any, args: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    """Endless sets of arguments that the op may write to, and will not find in the L2 cache."""
    cache_bytes = l2_bytes(tensors_in(args)[0].device)
    if bytes_in(args) > 2 * cache_bytes:
        yield from cycle([_with_written_copied(op, args)])
    else:
        yield from cycle(replicate(args, min(copies_to_miss(cache_bytes, args), _MOST_COPIES)))


def _with_written_copied(op: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(
        copy_of(value) if argument.is_write else value
        for value, argument in zip(args, op._schema.arguments, strict=False)
    )


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
