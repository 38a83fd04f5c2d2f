"""The op behind `grouped_mm` with offsets. Each form's gradients are products of the other forms.

`bias` has a row for each group, along the output's dimension that is not cut.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from hpc_ops.gemm.grouped.execution import run_grouped
from hpc_ops.gemm.grouped.forms import NAME, Cut, check_factors, cut_of, output_shape
from hpc_ops.gemm.grouped.reference import reference
from hpc_ops.gemm.operands import ALIGNED_ELEMENTS
from hpc_ops.runtime.errors import bad_argument, check_dtype, check_shape
from hpc_ops.runtime.op import Gradient, Op
from hpc_ops.runtime.planner import without_config


def _outputs(
    mat_a: Tensor,
    mat_b: Tensor,
    offs: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    algorithm: str | None,
) -> Tensor:
    check_factors(mat_a, mat_b, out_dtype)
    shape = output_shape(mat_a, mat_b, offs)
    if bias is not None:
        if len(shape) == 3:
            raise bad_argument(NAME, "bias", "be None for two 2D factors", "a tensor")
        check_dtype(NAME, "bias", bias, out_dtype or mat_a.dtype)
        check_shape(NAME, "bias", bias, (offs.shape[0], shape[1 if mat_b.dim() == 3 else 0]))
    return mat_a.new_empty(*shape, dtype=out_dtype)


def _kernel(
    out: Tensor,
    mat_a: Tensor,
    mat_b: Tensor,
    offs: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    algorithm: str | None,
) -> None:
    run_grouped(out, mat_a, mat_b, offs, bias, algorithm)


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    mat_a, mat_b, offs, _, _, algorithm = inputs
    cut = cut_of(mat_a.dim(), mat_b.dim())
    ctx.constants = cut, mat_a.dtype, mat_a.stride(-1) != 1, mat_b.stride(-1) != 1, algorithm
    # Each factor serves only the other's gradient, so frozen weights keep no input alive.
    needs = ctx.needs_input_grad
    ctx.save_for_backward(mat_a if needs[1] else None, mat_b if needs[0] else None, offs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    mat_a, mat_b, offs = ctx.saved_tensors
    needs_a, needs_b, _, needs_bias = ctx.needs_input_grad[:4]
    cut, dtype, a_is_transposed, b_is_transposed, algorithm = ctx.constants
    algorithm = without_config(algorithm)

    def times(left: Tensor, right: Tensor, transposed: bool) -> Tensor:
        # In the factor's own layout, or autograd would copy it into that.
        if transposed:
            return times(right.mT, left.mT, False).mT
        return grouped_product.in_backward(left, right, offs, None, None, algorithm)

    bias_grad = _sums_by_group(grad if cut is Cut.ROWS else grad.mT, offs) if needs_bias else None
    grad = grad.to(dtype)
    a_grad = times(grad, mat_b.mT, a_is_transposed) if needs_a else None
    b_grad = times(mat_a.mT, grad, b_is_transposed) if needs_b else None
    return a_grad, b_grad, None, bias_grad, None, None


def _sums_by_group(rows: Tensor, offs: Tensor) -> Tensor:
    ones = rows.new_ones(rows.shape[0], ALIGNED_ELEMENTS)
    return grouped_product.in_backward(ones.mT[:1], rows, offs, None, None, None).squeeze(1)


grouped_product = Op(
    "grouped_mm(Tensor mat_a, Tensor mat_b, Tensor offs, Tensor? bias, ScalarType? out_dtype, "
    "str? algorithm) -> Tensor",
    outputs=_outputs,
    kernel=_kernel,
    reference=reference,
    gradient=Gradient(_save, _backward),
)


@register_flop_formula(torch.ops.hpc_ops.grouped_mm)
def _flops(a_shape: torch.Size, b_shape: torch.Size, *_: Any, **__: Any) -> int:
    """As if the groups reached the end, since their sizes are not known on the host."""
    return 2 * a_shape[-2] * a_shape[-1] * b_shape[-1]
