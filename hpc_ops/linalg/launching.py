"""From an op's tensors to the one launcher that all solvers share."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hpc_ops.linalg.planning import SCALARS, Problem, Task, planner
from hpc_ops.runtime.layout import merged_stride
from hpc_ops.runtime.library import launch
from hpc_ops.runtime.prepared import Kernel

# From an op's outputs and arguments to the launcher's matrix, sides, result, pivots and info.
Pointers = Callable[[Any, tuple[Any, ...]], tuple[Any, ...]]


class _Operand:
    """How the kernel sees a batch of matrices, which is copied if no one stride walks the batch."""

    def __init__(self, tensor: Tensor, transposed: bool) -> None:
        *batch, rows, columns = tensor.shape
        *outer, row_stride, column_stride = tensor.stride()
        batch_stride = merged_stride(batch, outer, 0)
        self.transposed, self.is_copied = transposed, batch_stride is None
        if batch_stride is None:
            batch_stride, row_stride, column_stride = rows * columns, columns, 1
        # The stride of a dimension of size 1 means nothing, and the kernels look for a stride of 1.
        sizes, strides = [rows, columns], [row_stride, column_stride]
        strides = [stride if size > 1 else 1 for size, stride in zip(sizes, strides, strict=True)]
        order = -1 if transposed else 1
        self.rows, self.columns = sizes[::order]
        self.strides = (batch_stride, *strides[::order])

    def stored(self, tensor: Tensor) -> tuple[Tensor, tuple[int, ...]]:
        """The values in memory, and their strides."""
        if tensor.is_conj():  # It is no part of a signature, and resolving it may change strides.
            tensor = tensor.resolve_conj()
            return _Operand(tensor, self.transposed).stored(tensor)
        return tensor.contiguous() if self.is_copied else tensor, self.strides


def kernel_for(
    task: Task,
    pointers: Pointers,
    reference: Callable[..., Any],
    outputs: Any,
    args: tuple[Any, ...],
    transposed: tuple[bool, bool] = (False, False),
) -> Kernel:
    """`transposed` is for the matrix, and for the sides and result. `args` end in the algorithm."""
    matrix, sides, result = pointers(outputs, args)[:3]
    device, algorithm = matrix.get_device(), args[-1]
    a, x = _Operand(matrix, transposed[0]), _Operand(result, transposed[1])
    b = x if sides is None else _Operand(sides, transposed[1])
    batch, side_count = math.prod(matrix.shape[:-2]), 0 if sides is None else x.columns
    problem = Problem(SCALARS.index(matrix.dtype), int(task), batch, a.rows, a.columns, side_count)

    def kernel(outputs: Any, args: tuple[Any, ...]) -> None:
        plan = planner(device, algorithm, problem)
        if plan.vendor:
            with torch.no_grad():
                reference(*args, out=outputs)
            return
        matrix, sides, *rest = pointers(outputs, args)
        matrix, a_strides = a.stored(matrix)
        sides, b_strides = (None, b.strides) if sides is None else b.stored(sides)
        layout = a_strides, b_strides, x.strides
        launch("linalg", device, matrix, sides, *rest, problem, layout, plan.config)

    return kernel
