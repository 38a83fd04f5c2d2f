"""Chooses among a family's candidate plans, and remembers the choice."""

from collections.abc import Callable, Hashable, Iterable
from functools import lru_cache, partial
from typing import Any

from hpc_ops.runtime import cards, config, plans
from hpc_ops.runtime.errors import StrictError, bad_argument
from hpc_ops.runtime.logs import logger
from hpc_ops.runtime.plans import Plan

_REMEMBERED_PLANS = 4096


class Planner:
    """`propose(card, *problem)` is pure, and gives every plan that can run, best first.

    The problem is a tuple of all that a choice depends on: sizes, strides, alignment and, where
    they matter, torch's deterministic flag and fp32 precision.
    """

    def __init__(self, op: str, propose: Callable[..., Iterable[Plan]]) -> None:
        self.op = op
        self.propose = propose
        self._choose = lru_cache(_REMEMBERED_PLANS)(self._choose_anew)

    def __call__(self, device: int, algorithm: str | None, *problem: Hashable) -> Plan:
        now = config.current
        chosen = self._choose(device, algorithm, problem, now.strict, now.portable)
        if plans.is_watched():
            plans.report(chosen, partial(self._rivals, device, problem, now.portable))
        return chosen

    def _rivals(self, device: int, problem: Any, portable: bool) -> list[Plan]:
        return [self._own(plan) for plan in self._propose(device, problem, portable)]

    def _propose(self, device: int, problem: Any, portable: bool) -> Iterable[Plan]:
        card = cards.card(device)
        return self.propose(card.portable() if portable else card, *problem)

    def _own(self, plan: Plan) -> Plan:
        return plan._replace(op=self.op)

    def _choose_anew(
        self, device: int, algorithm: str | None, problem: Any, strict: bool, portable: bool
    ) -> Plan:
        passed_over = []
        for plan in self._propose(device, problem, portable):
            if algorithm is None:
                suits = not (strict and plan.vendor)
            else:
                suits = algorithm in (plan.algorithm, plan.name)
            if suits:
                chosen = self._own(plan)
                logger.info("%s for %s", chosen, problem)
                return chosen
            passed_over.append(plan)
        if algorithm is None:
            raise strict_error(self._own(passed_over[0]))
        names = ", ".join(dict.fromkeys(repr(plan.algorithm) for plan in passed_over))
        expected = f"be one that can run this call ({names}, or a name from hpc_ops.candidates)"
        raise bad_argument(self.op, "algorithm", expected, repr(algorithm), ValueError)


def strict_error(plan: Plan) -> StrictError:
    return StrictError(
        f"hpc_ops.{plan.op}: `strict` is on, and this call would take the {plan.algorithm} route "
        f"because {plan.reason}"
    )


def without_config(algorithm: str | None) -> str | None:
    """What a backward op inherits: the algorithm, but not a configuration made for other sizes."""
    return algorithm and algorithm.partition(":")[0]
