"""Routing for functions whose tensors come inside a holder, out of the sight of `public`."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from hpc_ops.runtime.op import Op
from hpc_ops.runtime.routing import FLOAT_DTYPES, announce_reference, obstacle

F = TypeVar("F", bound=Callable[..., Any])


def run(name: str, op: Op, dtype: torch.dtype, *args: Any) -> Any:
    """The op, or its reference where there is no kernel. `dtype` is that of the plain values."""
    reason = obstacle(args)
    if reason is None:
        if dtype in FLOAT_DTYPES:
            return op(*args)
        reason = f"there is no kernel for {dtype}"
    op.outputs(*args)  # For its checks.
    announce_reference(name, reason, args)
    return op.reference(*args)


def planned_among(*algorithms: str) -> Callable[[F], F]:
    """Opens a function to `hpc_ops.plan`, `candidates` and `algorithms`."""

    def mark(function: F) -> F:
        function.algorithms = algorithms  # type: ignore[attr-defined]
        return function

    return mark
