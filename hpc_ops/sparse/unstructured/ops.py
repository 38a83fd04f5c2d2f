"""The product with a sparse matrix, and the sampled product. Each is the other's gradient."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from hpc_ops.runtime.errors import bad_argument, check_dtype, check_shape
from hpc_ops.runtime.layout import ceil_div
from hpc_ops.runtime.op import Gradient, Op
from hpc_ops.sparse.unstructured import execution
from hpc_ops.sparse.unstructured.pattern import CUT_STEPS, SCHEMA, Pattern, spread

NAME = "sparse.mm"
_PARTS = len(Pattern._fields)
_EITHER_WIDTH = torch.int32, torch.int64
_INDEX_DTYPES = {"starts": _EITHER_WIDTH, "columns": _EITHER_WIDTH, "sorted_places": (torch.int16,)}


def _check_pattern(pattern: Pattern, width: int) -> None:
    """The sizes, on which the kernels rely."""
    rows, entries = pattern.starts.numel() - 1, pattern.columns.numel()
    if rows < 0:
        raise bad_argument(NAME, "starts", "hold an offset", "none")
    cuts, column_cuts = (ceil_div(count + entries, CUT_STEPS) + 1 for count in (rows, width))
    sizes = rows + 1, entries, cuts, width + 1, entries, column_cuts, entries, entries, entries
    for name, part, size in zip(Pattern._fields, pattern, sizes, strict=True):
        if part is not None:
            check_shape(NAME, name, part, (size,))
            check_dtype(NAME, name, part, *_INDEX_DTYPES.get(name, (torch.int32,)))
    for name, group in (("cuts", pattern[2:7]), ("sorted_columns", pattern[7:])):
        if len({part is None for part in group}) > 1:
            raise bad_argument(NAME, name, "come with the parts that follow it", "only some")


def _check_dense(name: str, dense: Tensor, rows: int | None, like: Tensor) -> None:
    if dense.dim() != 2:
        raise bad_argument(NAME, name, "have 2 dimensions", list(dense.shape))
    if rows is not None:
        check_shape(NAME, name, dense, (rows, dense.shape[1]))
    check_dtype(NAME, name, dense, like.dtype)
    if dense.device != like.device:
        raise bad_argument(NAME, name, f"be on {like.device}", dense.device)


def _product_outputs(values: Tensor, dense: Tensor, *args: Any) -> Tensor:
    pattern, (out_rows, transposed, _) = Pattern(*args[:_PARTS]), args[_PARTS:]
    rows = pattern.starts.numel() - 1
    _check_dense("mat2", dense, rows if transposed else None, values)
    _check_pattern(pattern, out_rows if transposed else dense.shape[0])
    check_shape(NAME, "values", values, pattern.columns.shape)
    if not transposed and out_rows != rows:
        raise bad_argument(NAME, "out_rows", f"be {rows}", out_rows)
    return dense.new_empty(size=(out_rows, dense.shape[1]))


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor


def _product_reference(values: Tensor, dense: Tensor, *args: Any) -> Tensor:
    (starts, sources), (out_rows, transposed, _) = args[:2], args[_PARTS:]
    targets = spread(starts, sources.shape[0])
    if transposed:
        sources, targets = targets, sources
    terms = _widened(values)[:, None] * _widened(dense).index_select(0, sources)
    sums = terms.new_zeros(out_rows, dense.shape[1]).index_add(0, targets.long(), terms)
    return sums.to(dense.dtype)


def _save(ctx: Any, inputs: Any, _: Tensor) -> None:
    """Each factor serves only the other's gradient."""
    first, second = inputs[:2]
    factors = first if second.requires_grad else None, second if first.requires_grad else None
    ctx.save_for_backward(*factors, *inputs[2 : 2 + _PARTS])
    ctx.rows, ctx.options = (first.shape[0], second.shape[0]), inputs[2 + _PARTS :]


def _product_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    values, dense, *pattern = ctx.saved_tensors
    transposed = ctx.options[1]
    values_grad = dense_grad = None
    if ctx.needs_input_grad[0]:
        values_grad = sampled.in_backward(
            *((dense, grad) if transposed else (grad, dense)), *pattern
        )
    if ctx.needs_input_grad[1]:
        dense_grad = product.in_backward(values, grad, *pattern, ctx.rows[1], not transposed, None)
    return values_grad, dense_grad, *[None] * (_PARTS + 3)


product = Op(
    f"sparse_mm(Tensor values, Tensor dense, {SCHEMA}, SymInt out_rows, bool transposed, "
    "str? algorithm) -> Tensor",
    outputs=_product_outputs,
    kernel=lambda out, values, dense, *args: execution.multiply(
        out, values, dense, Pattern(*args[:_PARTS]), *args[_PARTS + 1 :]
    ),
    reference=_product_reference,
    gradient=Gradient(_save, _product_backward),
)


def _sampled_outputs(left: Tensor, right: Tensor, *parts: Any) -> Tensor:
    pattern = Pattern(*parts)
    _check_dense("left", left, pattern.starts.numel() - 1, left)
    _check_dense("right", right, None, left)
    check_shape(NAME, "right", right, (right.shape[0], left.shape[1]))
    _check_pattern(pattern, right.shape[0])
    return left.new_empty(size=pattern.columns.shape)


def _sampled_reference(
    left: Tensor, right: Tensor, starts: Tensor, columns: Tensor, *_: Any
) -> Tensor:
    lefts = _widened(left).index_select(0, spread(starts, columns.shape[0]))
    return (lefts * _widened(right).index_select(0, columns)).sum(1).to(left.dtype)


def _sampled_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    left, right, *pattern = ctx.saved_tensors
    gradients = (
        product.in_backward(grad, other, *pattern, ctx.rows[side], side == 1, None)
        if ctx.needs_input_grad[side]
        else None
        for side, other in enumerate((right, left))
    )
    return *gradients, *[None] * _PARTS


sampled = Op(
    f"sparse_sampled(Tensor left, Tensor right, {SCHEMA}) -> Tensor",
    outputs=_sampled_outputs,
    kernel=lambda out, left, right, *parts: execution.sample(out, left, right, Pattern(*parts)),
    reference=_sampled_reference,
    gradient=Gradient(_save, _sampled_backward),
)


@register_flop_formula([torch.ops.hpc_ops.sparse_mm, torch.ops.hpc_ops.sparse_sampled])
def _flops(_: torch.Size, dense: torch.Size, *pattern: Any, **__: Any) -> int:
    return int(2 * pattern[1][0] * dense[1])
