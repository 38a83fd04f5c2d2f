"""Dropout. Its mask is a function of a key, so backward makes it again and nothing is stored."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hpc_ops.elementwise.in_place import InPlace
from hpc_ops.elementwise.mapping import Map
from hpc_ops.elementwise.orders import dense_strides, memory_order
from hpc_ops.elementwise.philox import KEY_SCHEMA, check_key, draw_key, random_words
from hpc_ops.runtime.errors import bad_argument, check_dtype
from hpc_ops.runtime.op import Gradient, Op
from hpc_ops.runtime.routing import FLOAT_DTYPES, public

_map = Map("dropout", is_random=True)

# The mask is dealt out in the result's memory order. Backward names that order, since the gradient
# may come in another.
Order = list[int] | None


def _check_probability(p: float) -> None:
    if not 0 <= p <= 1:
        raise bad_argument("dropout", "p", "be from 0 to 1", p, ValueError)


def _threshold_and_scale(p: float) -> tuple[int, float]:
    return min(round(p * 2**32), 2**32 - 1), 1 / (1 - p) if p < 1 else 0.0


def _check(x: Tensor, p: float, order: Order, key: Tensor | None, *_: Any) -> None:
    check_dtype("dropout", "input", x, *FLOAT_DTYPES)
    _check_probability(p)
    check_key("dropout", key)
    if order is not None and sorted(order) != list(range(x.dim())):
        raise bad_argument("dropout", "order", f"list {x.dim()} dimensions once each", order)


def _outputs(x: Tensor, p: float, order: Order, *rest: Any) -> Tensor:
    _check(x, p, order, *rest)
    if order is None:
        return torch.empty_like(x)
    return x.new_empty_strided(x.shape, dense_strides(x.shape, order))


def _kernel(y: Tensor, x: Tensor, p: float, order: Order, *rest: Any) -> None:
    _map(y, (x,), rest[3], rest[:3], *_threshold_and_scale(p))


def _reference(x: Tensor, p: float, order: Order, *rest: Any) -> Tensor:
    threshold, scale = _threshold_and_scale(p)
    if order is None:
        order = memory_order(torch.empty_like(x).stride())
    kept = random_words(x, order, rest[:3]) >= threshold
    return (x * (kept * scale).float()).to(x.dtype)


def _save(ctx: Any, inputs: Any, y: Tensor) -> None:
    _, ctx.p, _, key, *ctx.position, _ = inputs
    ctx.order, ctx.key = memory_order(y.stride()), key


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    return _dropout.in_backward(grad, ctx.p, ctx.order, ctx.key, *ctx.position, None), *[None] * 6


_dropout: Op = Op(
    f"dropout(Tensor input, float p, int[]? order, {KEY_SCHEMA}, str? algorithm) -> Tensor",
    outputs=_outputs,
    kernel=_kernel,
    reference=_reference,
    gradient=Gradient(_save, _backward),
)
_dropout_ = InPlace(_dropout, _check)


def _stock(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    generator: torch.Generator | None = None,
) -> Tensor:
    if generator is None or not training or not 0 < p < 1:
        return F.dropout(input, p, training, inplace)
    mask = torch.empty_like(input).bernoulli_(1 - p, generator=generator).div_(1 - p)
    return input.mul_(mask) if inplace else input * mask


@public(_stock, algorithms=("strided",))
def dropout(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    generator: torch.Generator | None = None,
    algorithm: str | None = None,
) -> Tensor:
    """`torch.nn.functional.dropout`, with a mask of its own that takes no memory."""
    _check_probability(p)
    if not training or p == 0:
        return input
    key = draw_key("dropout", input, generator)
    if inplace:
        return _dropout_("dropout", input, float(p), None, *key, algorithm)
    return _dropout(input, float(p), None, *key, algorithm)
