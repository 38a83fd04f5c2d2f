"""A plan says how one call runs. `plan`, `candidates` and `explain` show plans to users."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from hpc_ops.runtime.config import refuse_while_compiling
from hpc_ops.runtime.logs import logger


class Plan(NamedTuple):
    algorithm: str
    reason: str
    # The family's own description of the launch; its str() is short and tells it from its rivals.
    config: Any = None
    workspace_bytes: int = 0
    shared_bytes: int = 0
    # Whether a vendor library or stock torch does the work, which `strict` forbids.
    vendor: bool = False
    op: str = ""
    # Whether it runs only when `algorithm=` names it, and so is neither a default nor tuned.
    on_request: bool = False
    # Whether `autotune` measured it, where otherwise the planner's rules chose it.
    tuned: bool = False

    @property
    def name(self) -> str:
        """The value of `algorithm=` that selects exactly this plan."""
        return self.algorithm if self.config is None else f"{self.algorithm}:{self.config}"

    def __str__(self) -> str:
        return f"{self.op}: {self.name} ({self.reason})"


class explain:
    """A context manager that lists the plan of each call made, on any thread, while it is open.

    In compiled code it sees hpc_ops's kernels, but not calls that were traced into stock torch.
    """

    def __enter__(self) -> list[Plan]:
        refuse_while_compiling("explain")
        self.calls: list[Plan] = []
        _recorders.append(self)
        return self.calls

    def __exit__(self, *exception: object) -> None:
        _recorders.remove(self)


class _Probe(threading.local):
    active = False
    # While `autotune` times a call: it picks the plans, and nobody is told of them.
    referee: Callable[..., Plan] | None = None


class _Planned(BaseException):
    """Abandons a probed call at the point where it would start to compute."""

    def __init__(self, chosen: Plan, rivals: Sequence[Plan]) -> None:
        self.chosen, self.rivals = chosen, rivals


_recorders: list[explain] = []
_probe = _Probe()


def report(chosen: Plan, rivals: Callable[[], Sequence[Plan]] | None = None) -> None:
    """Announces that a call is about to run by this plan."""
    if _probe.referee:
        return
    if _probe.active:
        raise _Planned(chosen, rivals() if rivals else [chosen])
    for recorder in tuple(_recorders):
        recorder.calls.append(chosen)
    logger.debug("%s", chosen)


def is_watched() -> bool:
    return bool(_recorders) or _probe.active or logger.isEnabledFor(logging.DEBUG)


def referee() -> Callable[..., Plan] | None:
    return _probe.referee


@contextmanager
def refereed(by: Callable[..., Plan]) -> Iterator[None]:
    """On this thread, `by(question, chosen)` has the last word on what the planners choose."""
    before = _probe.active, _probe.referee
    _probe.active, _probe.referee = True, by
    try:
        yield
    finally:
        _probe.active, _probe.referee = before


def plan(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Plan:
    """How `function(*args, **kwargs)` would run, without running it."""
    return _probe_call(function, args, kwargs).chosen


def candidates(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Plan]:
    """Every plan that could run this call, the likely fastest first."""
    return list(_probe_call(function, args, kwargs).rivals)


def algorithms(function: Callable[..., Any]) -> list[str]:
    """The names that the function's `algorithm=` accepts, slowest first."""
    if not hasattr(function, "algorithms"):
        raise TypeError(f"hpc_ops: expected one of hpc_ops's functions, got {function!r}")
    return list(function.algorithms)


def _probe_call(function: Callable[..., Any], args: Any, kwargs: Any) -> _Planned:
    algorithms(function)
    refuse_while_compiling("plan")
    _probe.active = True
    try:
        # Asking must not move the generator, which a random op draws from before it plans.
        on_card = {a.device.index for a in args if isinstance(a, torch.Tensor) and a.is_cuda}
        with torch.random.fork_rng(devices=sorted(on_card)):
            function(*args, **kwargs)
    except _Planned as planned:
        return planned.with_traceback(None)
    finally:
        _probe.active = False
    nothing = Plan("none", "there is nothing to compute", op=function.__name__)
    return _Planned(nothing, [nothing])
