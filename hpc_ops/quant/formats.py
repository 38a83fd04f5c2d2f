"""The formats, the granularities, and the rules that a quantized tensor's parts obey."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hpc_ops.runtime.errors import bad_argument, check_choice, check_dtype, check_shape

# The rows and the columns that share a scale. WHOLE stands for all of them.
Block = tuple[int, int]
WHOLE = 0
PER_TENSOR, PER_ROW = (WHOLE, WHOLE), (1, WHOLE)
# "tensor", "row", a group size, or a block shape.
Granularity = str | int | tuple[int, int]
# The columns that a thread converts at once, and so under one scale.
OCTET = 8
# An INT4 row is stored in whole runs of this many codes.
RUN = 32
SIZE_LIMIT = 2**31 - 1024


class Format(NamedTuple):
    name: str
    # Its value in `Format` of csrc/quant/convert/coded.h.
    code: int
    # Of the stored data.
    dtype: torch.dtype
    lowest: int
    highest: int
    # The code for zero, where there are no zero points.
    middle: int = 0


INT8 = Format("int8", 0, torch.int8, -128, 127)
INT4 = Format("int4", 1, torch.uint8, 0, 15, 8)
FP8 = Format("fp8", 2, torch.float8_e4m3fn, -448, 448)
FP8_E5M2 = Format("fp8_e5m2", 3, torch.float8_e5m2, -57344, 57344)
FORMATS = {format.name: format for format in (INT8, INT4, FP8, FP8_E5M2)}
STORED_AS = {format.dtype: format for format in FORMATS.values()}
EIGHT_BIT_DTYPES = INT8.dtype, FP8.dtype, FP8_E5M2.dtype


def format_named(op: str, name: str, argument: str = "format") -> Format:
    if not (isinstance(name, str) and name in FORMATS):
        check_choice(op, argument, name, tuple(FORMATS))
    return FORMATS[name]


def block_of(op: str, granularity: Granularity, argument: str = "granularity") -> Block:
    if granularity == "row":
        return PER_ROW
    if granularity == "tensor":
        return PER_TENSOR
    sides = granularity if isinstance(granularity, tuple | list) else (1, granularity)
    if len(sides) != 2 or not all(isinstance(side, int) and side > 0 for side in sides):
        expected = "be 'tensor', 'row', a group size or a block's (rows, columns)"
        raise bad_argument(op, argument, expected, repr(granularity), ValueError)
    block = int(sides[0]), int(sides[1])
    check_block(op, argument, block)
    return block


def granularity_of(block: Block) -> Granularity:
    if block[1] == WHOLE:
        return "tensor" if block[0] == WHOLE else "row"
    return block[1] if block[0] == 1 else block


def check_block(op: str, argument: str, block: Sequence[int]) -> None:
    down, across = block
    if across % OCTET or not (0 <= down <= SIZE_LIMIT and 0 <= across <= SIZE_LIMIT):
        expected = f"span a multiple of {OCTET} columns, and under 2^31 each way"
        raise bad_argument(op, argument, expected, tuple(block), ValueError)


def scale_shape(rows: int, columns: int, block: Sequence[int]) -> tuple[int, int]:
    down, across = block
    blocks_down = (rows + down - 1) // down if down else 1
    return blocks_down, (columns + across - 1) // across if across else 1


def row_count(tensor: Tensor) -> int:
    """All dimensions but the last make the rows."""
    shape = tensor.shape
    return shape[0] if len(shape) == 2 else math.prod(shape[:-1])


def stored_width(dtype: torch.dtype, columns: int) -> int:
    return (columns + RUN - 1) // RUN * (RUN // 2) if dtype == INT4.dtype else columns


def column_count(data: Tensor, padding: int) -> int:
    return data.shape[-1] * 2 - padding if data.dtype == INT4.dtype else data.shape[-1]


def padding_of(dtype: torch.dtype, columns: int) -> int:
    """The unused places at the end of a stored row."""
    return -columns % RUN if dtype == INT4.dtype else 0


def check_stored(
    op: str,
    name: str,
    data: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    block: Sequence[int],
    columns: int,
) -> None:
    """Kernels trust parts that have passed this."""
    dtype = data.dtype
    if dtype not in STORED_AS:
        check_dtype(op, f"{name}.data", data, *STORED_AS)
    if not data.dim() or columns < 0 or data.shape[-1] != stored_width(dtype, columns):
        raise bad_argument(op, f"{name}.data", f"hold rows of {columns} values", list(data.shape))
    check_block(op, f"{name}.block", block)
    shape = scale_shape(row_count(data), columns, block)
    if scale.dtype != torch.float32 or scale.shape != shape:
        check_dtype(op, f"{name}.scale", scale, torch.float32)
        check_shape(op, f"{name}.scale", scale, shape)
    if zero_point is not None:
        if dtype.is_floating_point:
            raise bad_argument(op, f"{name}.zero_point", f"be None for {dtype}", "a tensor")
        check_dtype(op, f"{name}.zero_point", zero_point, torch.int8)
        check_shape(op, f"{name}.zero_point", zero_point, shape)
