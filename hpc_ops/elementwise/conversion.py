"""Writing values in a given dtype: `cast` and `fill_`."""

import math
from typing import Any

import torch
from torch import Tensor

from hpc_ops.elementwise.in_place import MutatingOp
from hpc_ops.elementwise.map_plans import ALGORITHMS
from hpc_ops.elementwise.mapping import Map
from hpc_ops.runtime.errors import bad_argument, check_choice, check_dtype
from hpc_ops.runtime.op import Gradient, Op
from hpc_ops.runtime.planner import without_config
from hpc_ops.runtime.routing import FLOAT_DTYPES, Unsupported, public

_LARGEST = {dtype: torch.finfo(dtype).max for dtype in FLOAT_DTYPES}

_cast_map, _fill_map = Map("cast"), Map("fill")


def _cast_outputs(x: Tensor, dtype: torch.dtype, algorithm: str | None) -> Tensor:
    check_dtype("cast", "x", x, *FLOAT_DTYPES)
    check_choice("cast", "dtype", dtype, FLOAT_DTYPES)
    return torch.empty_like(x, dtype=dtype)


def _cast_save(ctx: Any, inputs: Any, _: Tensor) -> None:
    ctx.dtype, ctx.algorithm = inputs[0].dtype, without_config(inputs[2])


cast_op: Op = Op(
    "cast(Tensor x, ScalarType dtype, str? algorithm) -> Tensor",
    outputs=_cast_outputs,
    kernel=lambda y, x, _, algorithm: _cast_map(y, (x,), algorithm),
    reference=lambda x, dtype, _: x.to(dtype),
    gradient=Gradient(
        _cast_save,
        lambda ctx, grad: (cast_op.in_backward(grad, ctx.dtype, ctx.algorithm), None, None),
    ),
)


def _stock_cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)


@public(_stock_cast, algorithms=ALGORITHMS)
def cast(x: Tensor, dtype: torch.dtype, *, algorithm: str | None = None) -> Tensor | Unsupported:
    """`x.to(dtype)`, which is `x` itself if it has that dtype already."""
    if dtype not in FLOAT_DTYPES:
        return Unsupported(f"there is no kernel for {dtype}")
    return x if x.dtype == dtype else cast_op(x, dtype, algorithm)


def check_in_range(op: str, name: str, value: float, dtype: torch.dtype) -> None:
    """Refuses a finite value that the dtype would turn into an infinity."""
    if _LARGEST[dtype] < abs(value) < math.inf:
        raise bad_argument(op, name, f"be within the range of {dtype}", value)


def _fill_check(x: Tensor, value: float, algorithm: str | None) -> None:
    check_dtype("fill_", "x", x, *FLOAT_DTYPES)
    check_in_range("fill_", "value", value, x.dtype)


_fill = MutatingOp(
    "fill_(Tensor(a!) x, float value, str? algorithm) -> ()",
    check=_fill_check,
    kernel=lambda x, value, algorithm: _fill_map(x, (), algorithm, value),
    reference=lambda x, value, _: torch.full_like(x, value),
)


def _stock_fill(x: Tensor, value: float | Tensor) -> Tensor:
    return x.fill_(value)


@public(_stock_fill, algorithms=ALGORITHMS)
def fill_(
    x: Tensor, value: float | Tensor, *, algorithm: str | None = None
) -> Tensor | Unsupported:
    """`x.fill_(value)`."""
    if not isinstance(value, (int, float)):
        return Unsupported("`value` is not a real Python number")
    if 0 in x.stride() and x.numel() > 1:
        return Unsupported("`x` is expanded")
    return _fill.overwrite("fill_", x, float(value), algorithm)
