"""Backward of the epilogue, in one pass: through the activation, and summed for the bias."""

import math

import torch
from torch import Tensor

from hpc_ops.runtime import cards
from hpc_ops.runtime.activations import ACTIVATIONS, activation_named
from hpc_ops.runtime.errors import bad_argument, check_dtype, check_shape
from hpc_ops.runtime.layout import (
    DTYPE_CODES,
    PACK_BYTES,
    as_rows,
    ceil_div,
    round_up,
    rows_are_packed,
)
from hpc_ops.runtime.library import launch
from hpc_ops.runtime.op import Op
from hpc_ops.runtime.routing import FLOAT_DTYPES

Outputs = tuple[Tensor | None, Tensor | None]

_NAME = "linear_epilogue_backward"
# A block of csrc/gemm/epilogue_gradient.cu: threads along a row, and the rows it loads at once.
_BLOCK_LANES, _STEP_ROWS = 16, 128
_BLOCKS_PER_MULTIPROCESSOR = 6
# Up to here, one block down each column beats a second launch.
_SINGLE_PASS_ROWS = 256


def _outputs(grad: Tensor, saved: Tensor | None, activation: str | None, sums: bool) -> Outputs:
    activation_named(_NAME, activation)
    if (saved is None) != (activation is None):
        raise bad_argument(_NAME, "saved", "come with an activation", "one without the other")
    if saved is not None:
        check_dtype(_NAME, "saved", saved, grad.dtype)
        check_shape(_NAME, "saved", saved, grad.shape)
    return (
        None if saved is None else grad.new_empty(size=grad.shape),
        grad.new_empty(grad.shape[-1]) if sums else None,
    )


def _kernel(
    outputs: Outputs, grad: Tensor, saved: Tensor | None, activation: str | None, _: bool
) -> None:
    check_dtype(_NAME, "grad", grad, *FLOAT_DTYPES)
    sums = outputs[1]
    if grad.numel() == 0:
        if sums is not None:
            sums.zero_()
        return
    device, width = grad.get_device(), grad.shape[-1]
    rows = grad.numel() // width
    operands = as_rows(grad, 1, width), as_rows(saved, 1, width)
    fold = _fold(rows, width * grad.itemsize) if all(s == width for _, s in operands) else 1
    if fold > 1:
        rows, width = rows // fold, width * fold
        operands = (operands[0][0], width), (operands[1][0], width)
    packed = rows_are_packed(width, grad.itemsize, *operands)
    packs = width * grad.itemsize // PACK_BYTES if packed else width
    chunk_rows = _chunk_rows(device, rows, packs, 1 if saved is None else 2)
    partials = None
    if sums is not None and (chunk_rows < rows or fold > 1):
        partials = grad.new_empty(ceil_div(rows, chunk_rows) * width, dtype=torch.float32)
    kinds = DTYPE_CODES[grad.dtype], ACTIVATIONS[activation].code, packed
    sizes = rows, width, chunk_rows, fold
    launch("epilogue_gradient", device, *operands, *outputs, partials, *sizes, *kinds)


def _fold(rows: int, row_bytes: int) -> int:
    """How many short, dense rows to take as one, so that they keep a block's lanes busy."""
    strip_bytes = _BLOCK_LANES * PACK_BYTES
    if rows <= _SINGLE_PASS_ROWS or row_bytes > 4 * strip_bytes:
        return 1
    return math.gcd(rows, strip_bytes // math.gcd(strip_bytes, row_bytes))


def _chunk_rows(device: int, rows: int, packs_per_row: int, operands: int) -> int:
    if rows <= _SINGLE_PASS_ROWS:
        return rows
    blocks = cards.card(device).multiprocessors * _BLOCKS_PER_MULTIPROCESSOR
    chunks = ceil_div(blocks, ceil_div(packs_per_row, _BLOCK_LANES))
    return round_up(ceil_div(rows, chunks), _STEP_ROWS // operands)


def _reference(grad: Tensor, saved: Tensor | None, activation: str | None, sums: bool) -> Outputs:
    if saved is not None:
        grad = ACTIVATIONS[activation].stock_gradient(grad, saved)
    return None if saved is None else grad, grad.sum_to_size(grad.shape[-1]) if sums else None


epilogue_gradient = Op(
    f"{_NAME}(Tensor grad, Tensor? saved, str? activation, bool sums) -> (Tensor?, Tensor?)",
    outputs=_outputs,
    kernel=_kernel,
    reference=_reference,
)
