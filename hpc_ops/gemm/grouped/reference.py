"""A grouped product in stock torch, one group at a time. It reads the offsets on the host."""

from itertools import accumulate, pairwise

import torch
from torch import Tensor

from hpc_ops.gemm.grouped.forms import Cut, cut_of


def reference(
    mat_a: Tensor,
    mat_b: Tensor,
    offs: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    algorithm: str | None = None,
) -> Tensor:
    cut = cut_of(mat_a.dim(), mat_b.dim())
    if cut is Cut.COLUMNS:
        return reference(mat_b.mT, mat_a.mT, offs, bias, out_dtype).mT.contiguous()
    out_dtype = out_dtype or mat_a.dtype
    # One rounding, as in the kernel.
    wide = torch.promote_types(mat_a.dtype, torch.float32)
    a, b = mat_a.to(wide), mat_b.to(wide)
    total = a.shape[0 if cut is Cut.ROWS else 1]
    ends = accumulate((min(end, total) for end in offs.tolist()), max, initial=0)
    *sizes, tail = [end - begin for begin, end in pairwise((*ends, total))]
    if cut is Cut.DEPTH:
        pairs = zip(a.split([*sizes, tail], 1), b.split([*sizes, tail]), strict=True)
        return torch.stack([left @ right for left, right in pairs])[:-1].to(out_dtype)
    groups = a.split([*sizes, tail])[:-1]
    parts = [rows @ matrix for rows, matrix in zip(groups, b.unbind(), strict=True)]
    if bias is not None:
        parts = [part + row for part, row in zip(parts, bias.unbind(), strict=True)]
    return torch.cat([*parts, a.new_zeros(tail, b.shape[-1])]).to(out_dtype)
