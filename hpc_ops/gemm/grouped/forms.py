"""The three ways in which offsets cut a product into groups, and the checks of its arguments."""

from enum import IntEnum

import torch
from torch import Tensor

from hpc_ops.runtime.errors import bad_argument, check_dtype, check_shape

NAME = "grouped_mm"


class Cut(IntEnum):
    """In the order of `Cut` in csrc/gemm/grouped/grouped.h."""

    ROWS = 0  # [M, K] @ [G, K, N] gives [M, N].
    COLUMNS = 1  # [G, M, K] @ [K, N] gives [M, N].
    DEPTH = 2  # [M, K] @ [K, N] gives [G, M, N].


def cut_of(a_dims: int, b_dims: int) -> Cut:
    return Cut.ROWS if b_dims == 3 else Cut.COLUMNS if a_dims == 3 else Cut.DEPTH


def check_factors(mat_a: Tensor, mat_b: Tensor, out_dtype: torch.dtype | None) -> None:
    a_shape, b_shape, dtype = mat_a.shape, mat_b.shape, mat_a.dtype
    for argument, shape in (("mat_a", a_shape), ("mat_b", b_shape)):
        if len(shape) not in (2, 3):
            raise bad_argument(NAME, argument, "have 2 or 3 dimensions", f"shape {list(shape)}")
    if a_shape[-1] != b_shape[-2]:
        expected = f"have {a_shape[-1]} rows, since `mat_a` has shape {list(a_shape)}"
        raise bad_argument(NAME, "mat_b", expected, f"shape {list(b_shape)}")
    check_dtype(NAME, "mat_b", mat_b, dtype)
    if out_dtype is not None and out_dtype not in (dtype, torch.float32):
        raise bad_argument(NAME, "out_dtype", f"be {dtype} or torch.float32", out_dtype)


def output_shape(mat_a: Tensor, mat_b: Tensor, offs: Tensor | None) -> tuple[int, ...]:
    """Also checks `offs` against factors that `check_factors` has passed."""
    *a_groups, m, _ = mat_a.shape
    *b_groups, _, n = mat_b.shape
    if a_groups and b_groups:
        if offs is not None:
            raise bad_argument(NAME, "offs", "be None for two 3D factors", "a tensor")
        if a_groups != b_groups:
            expected = f"have {a_groups[0]} matrices, as `mat_a` has"
            raise bad_argument(NAME, "mat_b", expected, f"shape {list(mat_b.shape)}")
        return a_groups[0], m, n
    if offs is None:
        raise bad_argument(NAME, "offs", "be a tensor, since a factor is 2D", None)
    check_dtype(NAME, "offs", offs, torch.int32)
    if a_groups or b_groups:
        check_shape(NAME, "offs", offs, (*a_groups, *b_groups))
        return m, n
    if offs.dim() != 1:
        raise bad_argument(NAME, "offs", "have 1 dimension", f"shape {list(offs.shape)}")
    return offs.shape[0], m, n
