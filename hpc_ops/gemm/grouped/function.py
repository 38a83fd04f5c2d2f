"""`grouped_mm`: torch's argument rules, mapped onto the grouped op and the dense one."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from hpc_ops.gemm import planning
from hpc_ops.gemm.grouped.forms import NAME, Cut, check_factors, cut_of, output_shape
from hpc_ops.gemm.grouped.op import grouped_product
from hpc_ops.gemm.grouped.planning import ALGORITHMS
from hpc_ops.gemm.grouped.reference import reference
from hpc_ops.gemm.product import product
from hpc_ops.runtime.errors import bad_argument, check_broadcasts, check_dtype
from hpc_ops.runtime.routing import public


def _stock(
    mat_a: Tensor,
    mat_b: Tensor,
    *,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    # torch's own function takes few dtypes and strides, but it needs no values on the host.
    if any(type(t) not in (Tensor, torch.nn.Parameter) or t.is_meta for t in (mat_a, mat_b)):
        return F.grouped_mm(mat_a, mat_b, offs=offs, bias=bias, out_dtype=out_dtype)
    return _compose(product.reference, reference, mat_a, mat_b, offs, bias, out_dtype, None)


# Two batches with no offsets are a plain product, which has more algorithms.
_PLAIN = [name for name in (*planning.ALGORITHMS, *planning.SPECIALISTS) if name not in ALGORITHMS]


@public(_stock, algorithms=ALGORITHMS, specialists=_PLAIN, autocast="lower")
def grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    *,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    algorithm: str | None = None,
) -> Tensor:
    """`mat_a @ mat_b` by groups, which end at `offs`; a drop-in for `F.grouped_mm`."""
    return _compose(product, grouped_product, mat_a, mat_b, offs, bias, out_dtype, algorithm)


def _compose(
    dense: Callable[..., tuple[Tensor, Tensor | None]],
    grouped: Callable[..., Tensor],
    mat_a: Tensor,
    mat_b: Tensor,
    offs: Tensor | None,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    algorithm: str | None,
) -> Tensor:
    if grouped is grouped_product and offs is not None and bias is None:  # The op checks these.
        return grouped(mat_a, mat_b, offs, None, out_dtype, algorithm)
    check_factors(mat_a, mat_b, out_dtype)
    shape = output_shape(mat_a, mat_b, offs)
    if bias is not None:
        check_dtype(NAME, "bias", bias, mat_a.dtype, out_dtype or mat_a.dtype)
        bias = bias.to(out_dtype or mat_a.dtype)
        if len(shape) == 3:
            check_broadcasts(NAME, "bias", bias, shape)
    if offs is None:
        residual = None if bias is None else bias.expand(shape)
        plain = 1.0, 1.0, None, False
        return dense(mat_a, mat_b.mT, None, residual, *plain, out_dtype, algorithm)[0]
    cut = cut_of(mat_a.dim(), mat_b.dim())
    if bias is None or cut is Cut.DEPTH:
        out = grouped(mat_a, mat_b, offs, None, out_dtype, algorithm)
        return out if bias is None else out + bias
    rows = _bias_by_group(bias, offs.shape[0], shape[1 if cut is Cut.ROWS else 0], cut)
    return grouped(mat_a, mat_b, offs, rows, out_dtype, algorithm)


def _bias_by_group(bias: Tensor, groups: int, width: int, cut: Cut) -> Tensor:
    """[groups, width], from a bias that is constant along the dimension that is cut."""
    full = (groups, 1, width) if cut is Cut.ROWS else (groups, width, 1)
    if cut is Cut.ROWS and bias.dim() == 2:
        if bias.shape[0] not in (1, groups):
            raise bad_argument(NAME, "bias", f"have 1 or {groups} rows", list(bias.shape))
        bias = bias.unsqueeze(1)
    check_broadcasts(NAME, "bias", bias, full)
    return bias.expand(full).squeeze(1 if cut is Cut.ROWS else 2)
