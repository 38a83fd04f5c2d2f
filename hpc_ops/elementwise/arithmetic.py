"""Weighted sums of two tensors, or of a tensor and a number."""

from typing import Any

import torch
from torch import Tensor

from hpc_ops.elementwise.conversion import cast_op
from hpc_ops.elementwise.map_plans import ALGORITHMS
from hpc_ops.elementwise.mapping import Map
from hpc_ops.elementwise.orders import empty_broadcast
from hpc_ops.runtime.errors import check_dtype
from hpc_ops.runtime.op import Gradient, Op
from hpc_ops.runtime.planner import without_config
from hpc_ops.runtime.routing import FLOAT_DTYPES, Unsupported, public

Pair = tuple[Tensor, Tensor]

_axpby_map, _gradients_map, _affine_map = Map("axpby"), Map("axpby_backward"), Map("affine")


def _affine_outputs(x: Tensor, a: float, b: float, algorithm: str | None) -> Tensor:
    check_dtype("affine", "x", x, *FLOAT_DTYPES)
    return torch.empty_like(x)


def _affine_save(ctx: Any, inputs: Any, _: Tensor) -> None:
    ctx.a, ctx.algorithm = inputs[1], without_config(inputs[3])


def _scaled(grad: Tensor, factor: float, algorithm: str | None) -> Tensor:
    # Adding -0.0 changes no value, not even the sign of a zero.
    return grad if factor == 1 else _affine.in_backward(grad, factor, -0.0, algorithm)


_affine: Op = Op(
    "affine(Tensor x, float a, float b, str? algorithm) -> Tensor",
    outputs=_affine_outputs,
    kernel=lambda y, x, a, b, algorithm: _affine_map(y, (x,), algorithm, a, b),
    reference=lambda x, a, b, _: (x.float() * a + b).to(x.dtype),
    gradient=Gradient(
        _affine_save, lambda ctx, grad: (_scaled(grad, ctx.a, ctx.algorithm), None, None, None)
    ),
)


def _sum_dtype(x: Tensor, y: Tensor) -> torch.dtype:
    """As in torch, a tensor without dimensions does not widen one that has some."""
    if x.dtype == y.dtype or (x.dim() and not y.dim()):
        return x.dtype
    return y.dtype if y.dim() and not x.dim() else torch.float32


def _outputs(x: Tensor, y: Tensor, a: float, b: float, algorithm: str | None) -> Tensor:
    check_dtype("axpby", "x", x, *FLOAT_DTYPES)
    check_dtype("axpby", "y", y, *FLOAT_DTYPES)
    return empty_broadcast("add", x, y, _sum_dtype(x, y))


def _kernel(total: Tensor, x: Tensor, y: Tensor, a: float, b: float, algorithm: str | None) -> None:
    # The kernel wants its first input in the result's dtype.
    if x.dtype != total.dtype:
        x, y, a, b = y, x, b, a
        if x.dtype != total.dtype:
            x = cast_op._run((x, total.dtype, None))
    _axpby_map(total, (x, y), algorithm, a, b)


def _reference(x: Tensor, y: Tensor, a: float, b: float, algorithm: str | None) -> Tensor:
    return (x.float() * a + y.float() * b).to(_sum_dtype(x, y))


def _gradients_outputs(grad: Tensor, a: float, b: float, algorithm: str | None) -> Pair:
    check_dtype("axpby_backward", "grad", grad, *FLOAT_DTYPES)
    return torch.empty_like(grad), torch.empty_like(grad)


def _gradients_kernel(pair: Pair, grad: Tensor, a: float, b: float, algorithm: str | None) -> None:
    _gradients_map(pair[0], (grad,), algorithm, a, b, second_output=pair[1])


_gradients = Op(
    "axpby_backward(Tensor grad, float a, float b, str? algorithm) -> (Tensor, Tensor)",
    outputs=_gradients_outputs,
    kernel=_gradients_kernel,
    reference=lambda grad, a, b, _: (a * grad, b * grad),
)


def _save(ctx: Any, inputs: Any, _: Tensor) -> None:
    x, y, a, b, algorithm = inputs
    ctx.terms = (x.shape, x.dtype, a), (y.shape, y.dtype, b)
    ctx.algorithm = without_config(algorithm)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    def gradient(shape: torch.Size, dtype: torch.dtype, factor: float) -> Tensor:
        result = grad
        if shape != grad.shape:
            # In 16 bits the sum could overflow before a small factor brings it back.
            wide = dtype == torch.float32 or factor != 1
            result = _sum_to(grad, shape, torch.float32 if wide else grad.dtype)
        result = _scaled(result, factor, ctx.algorithm)
        return (
            result if result.dtype == dtype else cast_op.in_backward(result, dtype, ctx.algorithm)
        )

    is_whole = (term[:2] == (grad.shape, grad.dtype) and term[2] != 1 for term in ctx.terms)
    if all(ctx.needs_input_grad[:2]) and all(is_whole) and not torch.is_grad_enabled():
        factors = (term[2] for term in ctx.terms)
        return *_gradients.in_backward(grad, *factors, ctx.algorithm), None, None, None
    needs = zip(ctx.needs_input_grad, ctx.terms, strict=False)
    return *(gradient(*term) if needed else None for needed, term in needs), None, None, None


def _sum_to(grad: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    added = grad.dim() - len(shape)
    dims = [*range(added), *(dim for dim, size in enumerate(shape, added) if size == 1)]
    return grad.sum(dims, keepdim=True, dtype=dtype).view(shape)


_axpby = Op(
    "axpby(Tensor x, Tensor y, float a, float b, str? algorithm) -> Tensor",
    outputs=_outputs,
    kernel=_kernel,
    reference=_reference,
    gradient=Gradient(_save, _backward),
)


def _is_real(value: object) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool)


def _weighted_sum(a: Any, x: Any, b: Any, y: Any, algorithm: str | None) -> Tensor | Unsupported:
    if not (_is_real(a) and _is_real(b)):
        return Unsupported("a factor is not a real Python number")
    if isinstance(x, Tensor) and isinstance(y, Tensor):
        if y.dtype not in FLOAT_DTYPES:
            return Unsupported(f"there is no kernel for {y.dtype}")
        return _axpby(x, y, float(a), float(b), algorithm)
    if isinstance(y, Tensor):
        a, x, b, y = b, y, a, x
    if not (isinstance(x, Tensor) and _is_real(y)):
        return Unsupported("a term is neither a tensor nor a real Python number")
    return _affine(x, float(a), float(b * y), algorithm)


@public(torch.add, algorithms=ALGORITHMS)
def add(
    input: Tensor | float,
    other: Tensor | float,
    *,
    alpha: float = 1,
    out: Tensor | None = None,
    algorithm: str | None = None,
) -> Tensor | Unsupported:
    """`torch.add`: `input + alpha * other`, with broadcasting and type promotion."""
    if out is not None:
        return Unsupported("`out` is given")
    return _weighted_sum(1, input, alpha, other, algorithm)


def _stock_axpby(a: float, x: Tensor, b: float, y: Tensor) -> Tensor:
    return a * x + b * y


@public(_stock_axpby, algorithms=ALGORITHMS)
def axpby(
    a: float, x: Tensor, b: float, y: Tensor, *, algorithm: str | None = None
) -> Tensor | Unsupported:
    """`a * x + b * y` in one pass, rounded once. It broadcasts and promotes as `add` does."""
    return _weighted_sum(a, x, b, y, algorithm)
