"""Runs a grouped product by its plan."""

import torch
from torch import Tensor

from hpc_ops.gemm.grouped.forms import NAME
from hpc_ops.gemm.grouped.planning import planner
from hpc_ops.gemm.operands import ALIGNED_ELEMENTS, allows_tf32, placement, repacked
from hpc_ops.runtime.errors import check_dtype
from hpc_ops.runtime.library import launch
from hpc_ops.runtime.routing import FLOAT_DTYPES

_NO_BIAS = None, 0, 0


def run_grouped(
    out: Tensor,
    mat_a: Tensor,
    mat_b: Tensor,
    offs: Tensor,
    bias: Tensor | None = None,
    algorithm: str | None = None,
    fills_tail: bool = True,
) -> None:
    """Takes arguments that the op would pass, and a contiguous `out` on a 16-byte boundary.

    Without `fills_tail`, the rows or columns past the last group are left as they are.
    """
    check_dtype(NAME, "mat_a", mat_a, *FLOAT_DTYPES)
    if not (mat_a.numel() and mat_b.numel()):
        if bias is None or not (bias.numel() and out.numel()):
            out.zero_()
            return
        # K is zero, and a product of zeros still puts the bias in its groups.
        mat_a = mat_a.new_zeros(*mat_a.shape[:-1], ALIGNED_ELEMENTS)
        mat_b = mat_b.new_zeros(*mat_b.shape[:-2], ALIGNED_ELEMENTS, mat_b.shape[-1])
    if not (groups := offs.numel()):
        return
    device, dtype = mat_a.get_device(), mat_a.dtype
    tf32 = dtype is torch.float32 and allows_tf32()
    problem = placement(mat_a), placement(mat_b), groups, dtype, out.dtype, tf32
    config = planner(device, algorithm, *problem).config
    launcher, swapped, a, b, total, constants, tiling, list_size = config
    if swapped:
        mat_a, mat_b = mat_b, mat_a
    if a.copied_elements or b.copied_elements:
        # The operands describe each factor with K last.
        if swapped:
            mat_a = mat_a.mT
        else:
            mat_b = mat_b.mT
        mat_a, mat_b = repacked(device, (mat_a, a), (mat_b, b))
    product = (
        (mat_a, a.layout),
        (mat_b, b.layout),
        out,
        _NO_BIAS if bias is None else (bias, *bias.stride()),
        (offs.contiguous(), groups, total),
        *constants,
        fills_tail,
    )
    launch(launcher, device, product, tiling, offs.new_empty(list_size) if list_size else None)
