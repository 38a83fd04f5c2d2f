"""Launches the kernels of csrc/sparse/unstructured."""

from typing import Any

import torch
from torch import Tensor

from hpc_ops.runtime.allocation import scratch
from hpc_ops.runtime.errors import check_dtype
from hpc_ops.runtime.layout import DTYPE_CODES, PACK_BYTES, as_rows, ceil_div, next_power_of_two
from hpc_ops.runtime.library import launch
from hpc_ops.runtime.routing import FLOAT_DTYPES
from hpc_ops.sparse.unstructured.pattern import CUT_STEPS, Pattern, spread, with_transpose
from hpc_ops.sparse.unstructured.planning import Problem, planner, team_lanes
from hpc_ops.sparse.unstructured.validation import check_size


def multiply(
    out: Tensor,
    values: Tensor,
    dense: Tensor,
    pattern: Pattern,
    transposed: bool,
    algorithm: str | None,
) -> None:
    if _has_nothing_to_sum(out, values, out, dense):
        return
    device, (out_rows, width), entries = out.get_device(), out.shape, values.shape[0]
    values, source = (
        values.contiguous(),
        as_rows(dense.contiguous() if width == 1 else dense, 1, width),
    )
    pack = _pack(width, out.itemsize, source)
    problem = Problem(
        next_power_of_two(out_rows + entries),
        next_power_of_two(dense.shape[0]),
        width,
        pack,
        out.itemsize,
        pattern.sorted_columns is not None and not transposed,
        ("missing" if pattern.order is None else "ready") if transposed else None,
        torch.are_deterministic_algorithms_enabled(),
    )
    lanes, tile_cuts, is_sorted = planner(device, algorithm, problem).config
    rows = width, pack, lanes, DTYPE_CODES[out.dtype]
    starts, indices, cuts = pattern[:3]
    if not tile_cuts:
        sums = (
            out.zero_()
            if out.dtype == torch.float32
            else torch.zeros_like(out, dtype=torch.float32)
        )
        launch(
            "sparse_scattered",
            device,
            _fields(starts, indices, out_rows),
            values,
            source,
            sums,
            rows,
        )
        if sums is not out:
            out.copy_(sums)
        return
    order = None
    if transposed:
        if pattern.order is None:
            pattern = with_transpose(starts, spread(starts, entries), indices, out_rows)
        assert pattern.column_starts is not None and pattern.rows is not None
        starts, indices, cuts = pattern.column_starts, pattern.rows, pattern.column_cuts
        order = pattern.order if pattern.order is None else pattern.order.contiguous()
    runs = ceil_div(out_rows + entries, CUT_STEPS)
    launch(
        "sparse_balanced",
        device,
        _fields(starts, indices, dense.shape[0]),
        values,
        order,
        scratch(device, runs + 1, torch.int32) if cuts is None else cuts.contiguous(),
        cuts is None,
        source,
        out,
        scratch(device, ceil_div(runs, tile_cuts) * 2 * width, torch.float32),
        rows,
        tile_cuts,
        tuple(part.contiguous() for part in pattern[7:] if part is not None)
        if is_sorted
        else (None, None),
    )


def sample(out: Tensor, left: Tensor, right: Tensor, pattern: Pattern) -> None:
    if _has_nothing_to_sum(out, out, left, right):
        return
    width = left.shape[1]
    sources = as_rows(left, 1, width), as_rows(right, 1, width)
    pack = _pack(width, out.itemsize, *sources)
    rows = width, pack, team_lanes(width, pack), DTYPE_CODES[out.dtype]
    fields = _fields(pattern.starts, pattern.columns, right.shape[0])
    launch("sparse_sampled", out.get_device(), fields, *sources, out, rows)


def _has_nothing_to_sum(out: Tensor, values: Tensor, first: Tensor, second: Tensor) -> bool:
    """Checks the kernels' limits, and fills the output if there is nothing for them."""
    check_dtype("sparse.mm", "mat1", out, *FLOAT_DTYPES)
    check_size("sparse.mm", "mat1", (first.shape[0], second.shape[0]), values.shape[0])
    check_size("sparse.mm", "mat2", second.shape, 0)
    is_empty = not (values.numel() and first.numel() and second.numel())
    if is_empty:
        out.zero_()
    return is_empty


def _pack(width: int, itemsize: int, *sources: tuple[Any, int]) -> int:
    bits = width * itemsize
    for tensor, stride in sources:
        bits |= tensor.data_ptr() | stride * itemsize
    return PACK_BYTES // itemsize if bits % PACK_BYTES == 0 else 1 if bits % (2 * itemsize) else 2


def _indices(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.contiguous(), tensor.itemsize // 4


def _fields(starts: Tensor, indices: Tensor, width: int) -> tuple[Any, ...]:
    return _indices(starts), _indices(indices), starts.shape[0] - 1, width, indices.shape[0]
