"""Chooses among a family's candidate plans, and remembers the choice."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from hpc_ops.runtime import cards, config, plans, winners
from hpc_ops.runtime.errors import StrictError, bad_argument
from hpc_ops.runtime.logs import logger
from hpc_ops.runtime.plans import Plan

_REMEMBERED_PLANS = 4096


class Question(NamedTuple):
    """All that one choice depends on."""

    planner: "Planner"
    device: int
    problem: tuple[Hashable, ...]
    strict: bool
    portable: bool

    def rivals(self) -> Iterator[Plan]:
        """Every plan that can run, best first by the planner's own rules."""
        card, op = cards.card(self.device), self.planner.op
        for plan in self.planner.propose(card.portable() if self.portable else card, *self.problem):
            yield plan._replace(op=op)

    def allows(self, plan: Plan) -> bool:
        """Whether the plan may run without being named."""
        return not (plan.on_request or (self.strict and plan.vendor))

    def key(self) -> str:
        """The same in every process."""
        modes = " strict" * self.strict + " portable" * self.portable
        return f"{self.planner.op}{_spelled(self.problem)}{modes}"


class Planner:
    """`propose(card, *problem)` is pure, and gives every plan that can run, best first.

    The problem is a tuple of all that a choice depends on: sizes, strides, alignment and, where
    they matter, torch's deterministic flag and fp32 precision. It holds only numbers, strings,
    dtypes, None and tuples of these. A winner that `autotune` has stored goes before the first.
    """

    def __init__(self, op: str, propose: Callable[..., Iterable[Plan]]) -> None:
        self.op = op
        self.propose = propose
        self._choose = lru_cache(_REMEMBERED_PLANS)(self._choose_anew)
        winners.observers.append(self._choose.cache_clear)

    def __call__(self, device: int, algorithm: str | None, *problem: Hashable) -> Plan:
        now = config.current
        chosen = self._choose(device, algorithm, problem, now.strict, now.portable)
        if plans.is_watched():
            question = Question(self, device, problem, now.strict, now.portable)
            if algorithm is None and (referee := plans.referee()):
                return referee(question, chosen)
            plans.report(chosen, lambda: list(question.rivals()))
        return chosen

    def _choose_anew(
        self, device: int, algorithm: str | None, problem: Any, strict: bool, portable: bool
    ) -> Plan:
        question = Question(self, device, problem, strict, portable)
        if algorithm is None:
            chosen = _tuned(question) or _first_allowed(question)
        else:
            chosen = _named(question, algorithm)
        logger.info("%s for %s", chosen, problem)
        return chosen


def _tuned(question: Question) -> Plan | None:
    stored = winners.for_device(question.device)
    if stored and (winner := stored.get(question.key())):
        for plan in filter(question.allows, question.rivals()):
            if plan.name == winner.plan:
                return plan._replace(reason=f"tuned: measured at {winner.us:.1f} us", tuned=True)
    return None


def _first_allowed(question: Question) -> Plan:
    for plan in filter(question.allows, question.rivals()):
        return plan
    raise strict_error(next(question.rivals()))


def _named(question: Question, algorithm: str) -> Plan:
    for plan in question.rivals():
        if algorithm in (plan.algorithm, plan.name):
            return plan
    raise unknown_algorithm(question.planner.op, algorithm, question.rivals())


def _spelled(value: object) -> str:
    if isinstance(value, tuple):
        return f"({','.join(map(_spelled, value))})"
    return str(value).removeprefix("torch.")


def unknown_algorithm(op: str, algorithm: str, rivals: Iterable[Plan]) -> Exception:
    names = ", ".join(dict.fromkeys(repr(plan.algorithm) for plan in rivals))
    expected = f"be one that can run this call ({names}, or a name from hpc_ops.candidates)"
    return bad_argument(op, "algorithm", expected, repr(algorithm), ValueError)


def strict_error(plan: Plan) -> StrictError:
    return StrictError(
        f"hpc_ops.{plan.op}: `strict` is on, and this call would take the {plan.algorithm} route "
        f"because {plan.reason}"
    )


def without_config(algorithm: str | None) -> str | None:
    """What a backward op inherits: the algorithm, but not a configuration made for other sizes."""
    return algorithm and algorithm.partition(":")[0]
