"""Checks the indices of a sparse matrix. Each check waits for the device."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hpc_ops.runtime.errors import bad_argument
from hpc_ops.sparse.unstructured.pattern import MAX_COUNT

# By the storage of the indices: what was last found sound there.
_sound: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()


def check_size(op: str, argument: str, shape: tuple[int, ...], entries: int) -> None:
    if len(shape) != 2 or max(*shape, entries) > MAX_COUNT:
        expected = f"have two sides, and at most {MAX_COUNT} rows, columns and entries"
        raise bad_argument(op, argument, expected, f"shape {list(shape)} with {entries} entries")


def check_compressed(
    op: str, argument: str, starts: Tensor, indices: Tensor, shape: tuple[int, int], by_rows: bool
) -> None:
    outer, inner = ("row", "column") if by_rows else ("column", "row")
    count, side = shape if by_rows else shape[::-1]
    entries = len(indices)
    if starts.shape != (count + 1,):
        raise bad_argument(op, argument, f"have {count + 1} {outer} offsets", list(starts.shape))
    wrong = starts.diff(prepend=starts.new_zeros(1)) < 0
    wrong[0] |= starts[0] != 0
    wrong[-1] |= starts[-1] != entries
    _refuse(op, argument, f"have {outer} offsets that rise from 0 to {entries}", starts, wrong)
    _check_range(op, argument, inner, indices, side)


def check_coordinates(
    op: str, argument: str, rows: Tensor, columns: Tensor, shape: tuple[int, int], is_sorted: bool
) -> None:
    _check_range(op, argument, "row", rows, shape[0])
    _check_range(op, argument, "column", columns, shape[1])
    if is_sorted:
        wrong = rows.diff(prepend=rows[:1]) < 0
        _refuse(op, argument, "have sorted rows, since it is marked as coalesced", rows, wrong)


def once(check: Callable[[], None], form: object, *indices: Tensor) -> None:
    """Runs `check` unless these very indices have passed it, or a CUDA graph is being captured.

    The kernels stay inside the tensors in any case.
    """
    versions = [None if each.is_inference() else each._version for each in indices]
    facts = form, versions, [(each.data_ptr(), each.shape, each.stride()) for each in indices]
    storage = indices[-1].untyped_storage()
    if _sound.get(storage) != facts and not (
        indices[0].is_cuda and torch.cuda.is_current_stream_capturing()
    ):
        check()
        _sound[storage] = facts


def _check_range(op: str, argument: str, name: str, indices: Tensor, side: int) -> None:
    wrong = (indices < 0) | (indices >= side)
    _refuse(op, argument, f"have {name} indices from 0 to {side - 1}", indices, wrong)


def _refuse(op: str, argument: str, expected: str, indices: Tensor, wrong: Tensor) -> None:
    if wrong.any():
        place = int(wrong.byte().argmax())
        raise bad_argument(op, argument, expected, f"{int(indices[place])} at position {place}")
