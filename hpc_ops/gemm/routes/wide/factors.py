"""How the kernels with an fp32 output reach a tensor."""

from typing import NamedTuple

from hpc_ops.gemm.operands import Operand, describe
from hpc_ops.gemm.problem import Placement
from hpc_ops.runtime.layout import merged_stride

# Between matrices, rows and columns.
Strides = tuple[int, int, int]


class Factor(NamedTuple):
    """The first three fill a `WideFactor` of csrc/gemm/wide/sm90/wide.h."""

    strides: Strides
    k_major: bool
    gathered: bool
    # The copy that the strides refer to, if one must be made.
    copy: Operand | None


def strides_of(placement: Placement, batch: int) -> Strides | None:
    """None if no one stride walks all the rows."""
    shape, strides, _ = placement
    first = int(batch > 1)
    row_stride = merged_stride(shape[first:-1], strides[first:-1], 0)
    return None if row_stride is None else (first * strides[0], row_stride, strides[-1])


def describe_factor(
    placement: Placement,
    size: tuple[int, int, int],
    itemsize: int,
    gathers: bool = True,
    transposable: bool = True,
) -> Factor:
    """What the copy engine cannot load is copied first, unless it is fp32 and the kernel `gathers`.

    Unless `transposable`, the result is K-major.
    """
    operand = describe(*placement, size, itemsize=itemsize, transposable=transposable)
    if gathers and itemsize == 4 and operand.copied_elements:
        strides = strides_of(placement, size[0])
        if strides:
            # Neighbouring threads fetch along the side whose values lie closer together.
            return Factor(strides, size[1] == 1 or strides[2] <= strides[1], True, None)
    stride, batch_stride, k_major = operand.layout
    strides = (batch_stride, stride, 1) if k_major else (batch_stride, 1, stride)
    return Factor(strides, k_major, False, operand if operand.copied_elements else None)
