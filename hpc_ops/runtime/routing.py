"""Decides whether a call can run on the kernels, or must go to stock torch (the reference)."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import wraps
from typing import Any, Literal, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad, profiler
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.overrides import handle_torch_function, has_torch_function
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from hpc_ops.runtime import cards, config, plans
from hpc_ops.runtime.errors import check_choice
from hpc_ops.runtime.planner import strict_error, without_config

P = ParamSpec("P")
R = TypeVar("R")

HALF_DTYPES = (torch.bfloat16, torch.float16)
FLOAT_DTYPES = (*HALF_DTYPES, torch.float32)

# Sends CPU tensors through the ops too, where each op's reference stands in for its kernel, so
# that schemas, fakes, autograd formulas and compilation can be tested without a GPU.
ops_take_cpu_tensors = False

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_TRACING_TYPES = (FakeTensor, FunctionalTensor)
# Tested first, since isinstance is slow to say no for a class with a metaclass.
_OTHER_TYPES = frozenset((float, int, tuple, bool, str, torch.dtype, torch.Size, list))
# Stock torch adds a residual outside the autocast op, so an fp32 residual stream stays in fp32.
# Sinks join the scores, which are in fp32.
_NEVER_CAST = ("out", "residual", "sinks")
_NOT_DENSE = "a tensor is nested, sparse or batched by vmap"


class Unsupported(NamedTuple):
    """Returned by the body of a public function, to hand the call to stock torch."""

    reason: str


def is_traced() -> bool:
    """Whether something is watching the dispatcher, and so must see a registered op."""
    return bool(
        is_compiling()
        or _len_torch_dispatch_stack()
        or is_in_torch_dispatch_mode()
        or _is_tracing()
        or profiler._is_profiler_enabled
    )


def obstacle(values: Iterable[Any]) -> str | None:
    """Why the kernels cannot take the tensors among `values`, if they cannot."""
    # These come first even when compiling: a registered op would silently drop the tangents.
    if _are_functorch_transforms_active():
        return "a torch.func transform is active"
    if forward_ad._current_level >= 0:
        return "forward-mode AD is active"
    eager = not is_dynamo_compiling()
    device = None
    for value in values:
        if value is None or (kind := type(value)) in _OTHER_TYPES:
            continue
        if kind in _PLAIN_TYPES:
            has_data = eager
        elif not isinstance(value, Tensor):
            continue
        elif kind in _TRACING_TYPES and is_traced():
            has_data = False
        else:
            return f"{kind.__name__} is a tensor subclass"
        if not value.is_cuda and not (ops_take_cpu_tensors and value.is_cpu):
            return f"a tensor is on the {value.device.type} device"
        if value.is_nested or not (has_data or value.layout == torch.strided):
            return _NOT_DENSE
        if has_data:
            try:  # The cheapest question that finds every tensor without a storage.
                address = value.data_ptr()
            except RuntimeError:
                return _NOT_DENSE
            if value.is_neg() or (not address and value.numel()):
                return "a tensor's values are implied and not stored"
        if device is None:
            device = value.get_device()
        elif device != value.get_device():
            return "the tensors are on different devices"
    if device is None:
        return "no argument is a tensor"
    if device >= 0 and not cards.has_kernels(device):
        return "the card is not an NVIDIA one from Ampere on"
    return None


def announce_reference(op: str, reason: str, values: Iterable[Any]) -> None:
    """Enforces `strict` and informs `explain`, before stock torch takes a call."""
    if config.current.strict and any(isinstance(v, Tensor) and v.is_cuda for v in values):
        raise strict_error(plans.Plan("reference", reason, op=op))
    if not is_compiling() and plans.is_watched():
        plans.report(plans.Plan("reference", reason, vendor=True, op=op))


def public(
    stock: Callable[..., Any],
    *,
    algorithms: Sequence[str],
    specialists: Sequence[str] = (),
    dtypes: Collection[torch.dtype] = FLOAT_DTYPES,
    autocast: Literal["lower", "fp32"] | None = None,
    takes_lists: bool = False,
    rescue: Callable[..., Any] | None = None,
) -> Callable[[Callable[P, R | Unsupported]], Callable[P, R]]:
    """Makes a public function from a body that calls ops, and its formula in stock torch.

    The body sees only dense CUDA tensors on one card, already cast for autocast, the first of
    them in one of `dtypes`. Every other call goes to `stock`, without its `algorithm=`.
    `specialists` are algorithms for some shapes only, which `hpc_ops.algorithms` does not list.
    Tensors inside lists and tuples count only if it `takes_lists`. `rescue` sees each call that has
    an obstacle, and returns None, or else the result of an equal call that it knows to have none.
    """

    def decorate(body: Callable[P, R | Unsupported]) -> Callable[P, R]:
        name = body.__name__

        def routed(*args: Any, **kwargs: Any) -> Any:
            values = (*args, *kwargs.values()) if kwargs else args
            if takes_lists:
                values = flattened(values)
            if not is_dynamo_compiling() and has_torch_function(values) and _is_overridden(values):
                return handle_torch_function(routed, values, *args, **kwargs)
            if kwargs and (algorithm := kwargs.get("algorithm")) is not None:
                known = without_config(algorithm) if isinstance(algorithm, str) else algorithm
                check_choice(name, "algorithm", known, (*algorithms, *specialists))
            reason = obstacle(values)
            if reason is None:
                first = args[0] if args and isinstance(args[0], Tensor) else _first_tensor(values)
                cast_to = None
                if autocast and _is_any_autocast_enabled() and _may_cast(autocast, values, kwargs):
                    cast_to = _autocast_dtype(autocast, first.device.type)
                dtype = cast_to if cast_to and _is_castable(first) else first.dtype
                if dtype not in dtypes:
                    reason = f"there is no kernel for {dtype}"
                else:
                    if cast_to:
                        args, kwargs = _cast_arguments(args, kwargs, cast_to)
                    result = body(*args, **kwargs)
                    if type(result) is not Unsupported:
                        return result
                    reason = result.reason
            elif rescue is not None and (result := rescue(*args, **kwargs)) is not None:
                return result
            announce_reference(name, reason, values)
            kwargs.pop("algorithm", None)
            return stock(*args, **kwargs)

        # Dynamo counts recompilations by code object, so the functions must not share one.
        routed.__code__ = routed.__code__.replace(co_name=name)
        routed.algorithms = tuple(algorithms)  # type: ignore[attr-defined]
        routed.specialists = tuple(specialists)  # type: ignore[attr-defined]
        wraps(body)(routed)
        return routed

    return decorate


def flattened(values: Iterable[Any]) -> tuple[Any, ...]:
    """The values, with the items of each list or tuple in its place."""
    flat: list[Any] = []
    for value in values:
        flat += value if isinstance(value, list | tuple) else (value,)
    return tuple(flat)


def _is_overridden(values: Iterable[Any]) -> bool:
    """True for modes and fx proxies. A subclass knows only torch's functions, so it gets those."""
    return not any(
        isinstance(value, Tensor) and type(value) not in _PLAIN_TYPES + _TRACING_TYPES
        for value in values
    )


def _first_tensor(values: Iterable[Any]) -> Tensor:
    return [value for value in values if isinstance(value, Tensor)][0]  # noqa: RUF015


def _may_cast(policy: str, values: Iterable[Any], kwargs: dict[str, Any]) -> bool:
    """As in torch, a product that is told its output, or its output's dtype, is not cast."""
    if policy != "lower":
        return True
    return kwargs.get("out") is None and not any(isinstance(v, torch.dtype) for v in values)


def _autocast_dtype(policy: str, device_type: str) -> torch.dtype | None:
    if not torch.is_autocast_enabled(device_type):
        return None
    if policy == "lower":
        return torch.get_autocast_dtype(device_type)
    # torch widens these ops on CUDA alone.
    return torch.float32 if device_type == "cuda" else None


def lowered(*tensors: Tensor) -> tuple[Tensor, ...]:
    """The policy "lower", for a function that applies it to only some of its tensors."""
    dtype = _is_any_autocast_enabled() and _autocast_dtype("lower", tensors[0].device.type)
    return tuple(_cast(tensor, dtype) for tensor in tensors) if dtype else tensors


def _is_castable(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64


def _cast_arguments(args: Any, kwargs: Any, dtype: torch.dtype) -> tuple[Any, Any]:
    named = {k: v if k in _NEVER_CAST else _cast(v, dtype) for k, v in kwargs.items()}
    return tuple(_cast(value, dtype) for value in args), named


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, list | tuple) and any(isinstance(item, Tensor) for item in value):
        return [_cast(item, dtype) for item in value]
    if not _is_castable(value) or value.dtype == dtype:
        return value
    is_weight = not is_traced() and value.requires_grad and value.is_leaf and value.dim() > 1
    if is_weight and dtype != torch.float32:
        # Autocast casts a weight once for a whole region, and keeps the copy in a cache that only
        # its own ops reach. This is one of them, and it returns a view of that copy.
        value = torch._VF.einsum("...", (value,))  # type: ignore[attr-defined]
    return value.to(dtype=dtype)


def widening_of(aten_op: str) -> Literal["fp32"] | None:
    """The autocast policy of an op that some torch versions run in fp32 and others leave alone."""
    widened = torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{aten_op}", "AutocastCUDA")
    return "fp32" if widened else None
