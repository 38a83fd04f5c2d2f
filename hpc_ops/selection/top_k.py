"""`topk`, a drop-in for torch's."""

import math
import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from hpc_ops.runtime.errors import bad_argument, check_dtype
from hpc_ops.runtime.layout import DTYPE_CODES, PACK_BYTES, merged_stride
from hpc_ops.runtime.library import launch
from hpc_ops.runtime.op import Gradient, Op
from hpc_ops.runtime.routing import FLOAT_DTYPES, Unsupported, public
from hpc_ops.selection.planning import ALGORITHMS, planner


class Slices(NamedTuple):
    """The struct of this name in csrc/selection/topk.h."""

    number: int
    inner: int
    width: int
    outer_stride: int
    inner_stride: int
    step: int


@lru_cache(4096)
def as_slices(shape: tuple[int, ...], strides: tuple[int, ...], dim: int) -> Slices | None:
    """The layout as [outer, width, inner], or None if three strides cannot describe it."""
    dim %= len(shape)
    before, after = shape[:dim], shape[dim + 1 :]
    outer_stride = merged_stride(before, strides[:dim], 0)
    inner_stride = merged_stride(after, strides[dim + 1 :], 0)
    if outer_stride is None or inner_stride is None:
        return None
    inner = math.prod(after)
    number = math.prod(before) * inner
    return Slices(number, inner, shape[dim], outer_stride, inner_stride, strides[dim])


def _check(shape: Sequence[int], k: int, dim: int) -> None:
    if not -len(shape) <= dim < len(shape):
        expected = f"be in the range [{-len(shape)}, {len(shape) - 1}]"
        raise bad_argument("topk", "dim", expected, dim, IndexError)
    if k < 0 or k > shape[dim]:
        raise bad_argument("topk", "k", f"be in the range [0, {shape[dim]}]", k)


def _outputs(input: Tensor, k: int, dim: int, *_: Any) -> tuple[Tensor, Tensor]:
    shape = list(input.shape)
    _check(shape, k, dim)
    check_dtype("topk", "input", input, *FLOAT_DTYPES)
    shape[dim] = k
    return input.new_empty(size=shape), input.new_empty(size=shape, dtype=torch.int64)


def launch_topk(
    outputs: tuple[Tensor, Tensor],
    input: Tensor,
    k: int,
    dim: int,
    largest: bool,
    sorted: bool,
    algorithm: str | None,
) -> None:
    values, indices = outputs
    if not values.numel():
        return
    slices = as_slices(input.shape, input.stride(), dim)
    if slices is None:
        return launch_topk(outputs, input.contiguous(), k, dim, largest, sorted, algorithm)
    number, _, width, outer_stride, inner_stride, step = slices
    device, itemsize, span = input.get_device(), input.itemsize, width
    if step == 1 and (input.data_ptr() | (outer_stride | inner_stride) * itemsize) % PACK_BYTES:
        span += PACK_BYTES // itemsize - 1
    plan = planner(device, algorithm, number, width, k, itemsize, span, step == 1)
    problem = (input, values, indices, DTYPE_CODES[input.dtype], slices, k, largest)
    if plan.algorithm in ("thread", "warp"):
        launch(f"topk_{plan.algorithm}", device, *problem)
    elif plan.vendor:
        torch.topk(input.detach(), k, dim, largest, sorted, out=outputs)
    else:
        size = plan.workspace_bytes
        trees = input.new_empty(size, dtype=torch.uint8) if size else None
        launch("topk_block", device, problem, sorted, trees, *plan.config)


def stable_topk(input: Tensor, k: int, dim: int, largest: bool, *_: Any) -> tuple[Tensor, Tensor]:
    """The kernels' answer in stock torch, whose own topk leaves the order of ties open."""
    order = input.argsort(dim=dim, descending=largest, stable=True)
    indices = order.narrow(dim, 0, k).clone(memory_format=torch.contiguous_format)
    return input.gather(dim, indices), indices


def _save(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
    ctx.shape, ctx.dim = inputs[0].shape, inputs[2]
    ctx.save_for_backward(output[1])


def _backward(ctx: Any, grad: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
    (indices,) = ctx.saved_tensors
    return (
        grad.new_zeros(size=ctx.shape).scatter_(ctx.dim, indices, grad),
        None,
        None,
        None,
        None,
        None,
    )


_topk = Op(
    "topk(Tensor input, SymInt k, int dim, bool largest, bool sorted, str? algorithm)"
    " -> (Tensor, Tensor)",
    outputs=_outputs,
    kernel=launch_topk,
    reference=stable_topk,
    gradient=Gradient(_save, _backward),
)


def _stock(
    input: Tensor,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
    *,
    out: tuple[Tensor, Tensor] | None = None,
) -> Any:
    # On CUDA torch's topk keeps the lower indices among ties. On the CPU it keeps any.
    plain = type(input) in (Tensor, Parameter) and input.is_cpu and input.is_floating_point()
    if plain and input.dim() and out is None and type(largest) is type(sorted) is bool:
        k, dim = _as_integer("k", k), _as_integer("dim", dim)
        _check(input.shape, k, dim)
        return torch.return_types.topk(stable_topk(input, k, dim, largest))
    if out is None:
        return torch.topk(input, k, dim, largest, sorted)
    return torch.topk(input, k, dim, largest, sorted, out=out)


@public(_stock, algorithms=ALGORITHMS)
def topk(
    input: Tensor,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
    *,
    out: tuple[Tensor, Tensor] | None = None,
    algorithm: str | None = None,
) -> torch.return_types.topk | Unsupported:
    """The `k` largest or smallest elements along `dim`, and their indices, as `torch.topk`.

    NaN ranks above infinity and -0.0 equals 0.0. On the kernels, which serve `k` up to 1024, the
    lower index wins among equal values, and comes first.
    """
    if out is not None:
        return Unsupported("`out` is given")
    if type(k) is not int or type(dim) is not int:
        k, dim = _as_integer("k", k), _as_integer("dim", dim)
    if type(largest) is not bool or type(sorted) is not bool:
        return Unsupported("`largest` or `sorted` is not a bool")
    if input.dim() == 0:
        # torch returns the scalar itself, even for k = 0.
        _check((1,), k, dim)
        values, indices = _topk(input.unsqueeze(0), 1, 0, largest, sorted, algorithm)
        return torch.return_types.topk((values.squeeze(0), indices.squeeze(0)))
    return torch.return_types.topk(_topk(input, k, dim, largest, sorted, algorithm))


def _as_integer(argument: str, value: Any) -> Any:
    if type(value) is int or isinstance(value, torch.SymInt):
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise bad_argument("topk", argument, "be an integer", type(value).__name__, TypeError)
    return operator.index(value)
