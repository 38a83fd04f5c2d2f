"""The ops that prune and check a dense matrix, and move it to and from the compressed layout."""

from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from hpc_ops.quant.problem import TYPE_CODES
from hpc_ops.runtime import holders
from hpc_ops.runtime.errors import bad_argument, check_dtype, check_shape
from hpc_ops.runtime.layout import aligned_copy
from hpc_ops.runtime.library import launch
from hpc_ops.runtime.op import Gradient, Op
from hpc_ops.sparse.structured import layout, selection
from hpc_ops.sparse.structured.layout import (
    DTYPES,
    GROUPS,
    SLAB_ROWS,
    check_compressed,
    check_dense,
    layout_of,
    stored_layout,
)


class Move(IntEnum):
    """As in csrc/sparse/structured/convert.h."""

    PRUNE = 0
    CHECK = 1
    COMPRESS = 2
    GATHER = 3
    EXPAND = 4


def run(name: str, op: Op, *args: Any) -> Any:
    """The op, or its reference where there is no kernel."""
    dtype = args[0].dtype
    return holders.run(name, op, torch.float32 if dtype == torch.int8 else dtype, *args)


def _launch(
    move: Move,
    dense: Tensor,
    pattern: str,
    *,
    target: Tensor | None = None,
    parts: tuple[Tensor | None, Tensor | None] = (None, None),
    fault: Tensor | None = None,
    kernel: str = "sparse24_convert",
) -> None:
    sizes, strides = (1, *dense.shape)[-3:], (0, *dense.stride())[-3:]
    check_dtype("sparse", "weight", dense, *DTYPES)
    layout.check_sides("sparse", *sizes)
    options = TYPE_CODES[dense.dtype], pattern == "1:2", move
    if dense.numel():
        launch(
            kernel, dense.get_device(), (dense, strides), target, *parts, fault, *sizes, *options
        )


def _pruned_outputs(weight: Tensor, pattern: str, in_tiles: bool) -> Tensor:
    check_dense("sparse.prune", weight, pattern)
    return weight.new_empty(weight.shape)


def _prune(out: Tensor, weight: Tensor, pattern: str, in_tiles: bool) -> None:
    kernel = "sparse24_prune_tiles" if in_tiles else "sparse24_convert"
    _launch(Move.PRUNE, weight, pattern, target=out, kernel=kernel)


def _prune_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    return grad.masked_fill(ctx.saved_tensors[0] == 0, 0), None, None


def _prune_reference(weight: Tensor, pattern: str, in_tiles: bool) -> Tensor:
    pruned = selection.prune(weight, pattern, in_tiles)
    return pruned.masked_fill(pruned == 0, 0)


prune_op = Op(
    "sparse24_prune(Tensor weight, str pattern, bool in_tiles) -> Tensor",
    outputs=_pruned_outputs,
    kernel=_prune,
    reference=_prune_reference,
    gradient=Gradient(lambda ctx, _, out: ctx.save_for_backward(out), _prune_backward),
)


def _fault_outputs(weight: Tensor, pattern: str) -> Tensor:
    check_dense("sparse.is_pruned", weight, pattern)
    return weight.new_empty((), dtype=torch.int64)


def _find_fault(out: Tensor, weight: Tensor, pattern: str) -> None:
    _launch(Move.CHECK, weight, pattern, fault=out.fill_(selection.NO_FAULT))


fault_op = Op(
    "sparse24_first_fault(Tensor weight, str pattern) -> Tensor",
    outputs=_fault_outputs,
    kernel=_find_fault,
    reference=selection.first_fault,
)


def _refuse_fault(weight: Tensor, pattern: str, fault: Tensor) -> None:
    if (index := int(fault)) == selection.NO_FAULT:
        return
    *rows, column = map(int, torch.unravel_index(torch.tensor(index), weight.shape))
    group = weight[tuple(rows)][column : column + GROUPS[pattern]].tolist()
    place = ", ".join([*map(str, rows), f"{column}:{column + len(group)}"])
    expected = f"be {pattern} sparse, as sparse.prune leaves it"
    raise bad_argument("sparse.compress", "weight", expected, f"{group} at [{place}]", ValueError)


def _compressed_outputs(weight: Tensor, pattern: str, prunes: bool) -> tuple[Tensor, Tensor]:
    check_dense("sparse.compress", weight, pattern)
    values, metadata = layout_of(pattern, weight.dtype).shapes(*weight.shape)
    return weight.new_empty(values), weight.new_empty(metadata, dtype=torch.int32)


def _compress(parts: tuple[Tensor, Tensor], weight: Tensor, pattern: str, prunes: bool) -> None:
    if not prunes:
        if torch.cuda.is_current_stream_capturing():
            expected = "be True while a CUDA graph is captured, since the check waits for the GPU"
            raise bad_argument("sparse.compress", "prune", expected, prunes)
        _find_fault(fault := _fault_outputs(weight, pattern), weight, pattern)
        _refuse_fault(weight, pattern, fault)
    _launch(Move.COMPRESS, weight, pattern, parts=parts)


def _compress_reference(weight: Tensor, pattern: str, prunes: bool) -> tuple[Tensor, Tensor]:
    if not prunes and not weight.is_meta:
        _refuse_fault(weight, pattern, selection.first_fault(weight, pattern))
    chosen = layout_of(pattern, weight.dtype)
    groups = layout.grouped(layout.padded(weight, SLAB_ROWS, chosen.step_columns), chosen.group)
    metadata = layout.metadata_of(selection.largest_places(groups), chosen)
    return layout.gather(weight, metadata, pattern), metadata


def _save_places(ctx: Any, dense: Tensor, metadata: Tensor) -> None:
    ctx.sides = dense.shape[-2:]
    ctx.save_for_backward(metadata)


def _expand_gradient(ctx: Any, grad: Tensor, *_: Any) -> tuple[Any, ...]:
    return expand_op.in_backward(grad, *ctx.saved_tensors, *ctx.sides), None, None


compress_op = Op(
    "sparse24_compress(Tensor weight, str pattern, bool prunes) -> (Tensor, Tensor)",
    outputs=_compressed_outputs,
    kernel=_compress,
    reference=_compress_reference,
    gradient=Gradient(lambda ctx, args, out: _save_places(ctx, args[0], out[1]), _expand_gradient),
)


def _gathered_outputs(dense: Tensor, metadata: Tensor, pattern: str) -> Tensor:
    name = "sparse24_gather"
    check_dense(name, dense, pattern)
    shapes = layout_of(pattern, dense.dtype).shapes(*dense.shape)
    check_shape(name, "metadata", metadata, shapes[1])
    check_dtype(name, "metadata", metadata, torch.int32)
    return dense.new_empty(shapes[0])


def _gather(values: Tensor, dense: Tensor, metadata: Tensor, pattern: str) -> None:
    _launch(Move.GATHER, dense, pattern, parts=(values, aligned_copy(metadata)))


gather_op = Op(
    "sparse24_gather(Tensor dense, Tensor metadata, str pattern) -> Tensor",
    outputs=_gathered_outputs,
    kernel=_gather,
    reference=layout.gather,
    gradient=Gradient(lambda ctx, args, _: _save_places(ctx, *args[:2]), _expand_gradient),
)


def _dense_outputs(values: Tensor, metadata: Tensor, rows: int, columns: int) -> Tensor:
    check_compressed("sparse.to_dense", values, metadata, rows, columns)
    return values.new_empty((*values.shape[:-5], rows, columns))


def _expand(out: Tensor, values: Tensor, metadata: Tensor, rows: int, columns: int) -> None:
    parts = aligned_copy(values), aligned_copy(metadata)
    _launch(Move.EXPAND, out, stored_layout(values).pattern, target=out, parts=parts)


def _save_pattern(ctx: Any, args: Any, _: Tensor) -> None:
    ctx.pattern = stored_layout(args[0]).pattern
    ctx.save_for_backward(args[1])


def _gather_gradient(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    return gather_op.in_backward(grad, *ctx.saved_tensors, ctx.pattern), None, None, None


expand_op = Op(
    "sparse24_expand(Tensor values, Tensor metadata, SymInt rows, SymInt columns) -> Tensor",
    outputs=_dense_outputs,
    kernel=_expand,
    reference=layout.expand,
    gradient=Gradient(_save_pattern, _gather_gradient),
)
