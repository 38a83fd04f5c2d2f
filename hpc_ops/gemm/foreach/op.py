"""The op behind `foreach_mm` and its gradients."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from hpc_ops.gemm.execution import run_product
from hpc_ops.gemm.foreach.members import member
from hpc_ops.gemm.foreach.planning import planner
from hpc_ops.gemm.operands import allows_tf32
from hpc_ops.runtime.errors import bad_argument, check_dtype
from hpc_ops.runtime.layout import DTYPE_CODES, PACK_BYTES
from hpc_ops.runtime.library import launch
from hpc_ops.runtime.op import Gradient, ListOp
from hpc_ops.runtime.routing import FLOAT_DTYPES


def check_lengths(list_of_a: list[Tensor], list_of_b: list[Tensor]) -> None:
    if len(list_of_a) != len(list_of_b):
        expected = f"hold {len(list_of_a)} matrices, as `list_of_a` does"
        raise bad_argument("foreach_mm", "list_of_b", expected, len(list_of_b))


def _outputs(list_of_a: list[Tensor], list_of_b: list[Tensor], _: str | None) -> list[Tensor]:
    check_lengths(list_of_a, list_of_b)
    dtype = list_of_a[0].dtype
    outputs: list[Tensor] = []
    for a, b in zip(list_of_a, list_of_b, strict=True):
        a_shape, b_shape = a.shape, b.shape
        fits = len(a_shape) == len(b_shape) == 2 and a_shape[1] == b_shape[0]
        if not (fits and a.dtype is b.dtype is dtype):
            _refuse(len(outputs), a, b, dtype)
        outputs.append(a.new_empty(a_shape[0], b_shape[1]))
    return outputs


def _refuse(position: int, a: Tensor, b: Tensor, dtype: torch.dtype) -> None:
    a_name, b_name = f"list_of_a[{position}]", f"list_of_b[{position}]"
    for argument, matrix in ((a_name, a), (b_name, b)):
        if matrix.dim() != 2:
            raise bad_argument("foreach_mm", argument, "be a matrix", f"shape {list(matrix.shape)}")
        check_dtype("foreach_mm", argument, matrix, dtype)
    expected = f"have {a.shape[1]} rows, since `{a_name}` has shape {list(a.shape)}"
    raise bad_argument("foreach_mm", b_name, expected, f"shape {list(b.shape)}")


def _kernel(
    outputs: list[Tensor], list_of_a: list[Tensor], list_of_b: list[Tensor], algorithm: str | None
) -> None:
    first = list_of_a[0]
    check_dtype("foreach_mm", "list_of_a[0]", first, *FLOAT_DTYPES)
    device, dtype = first.get_device(), first.dtype
    is_half = dtype is not torch.float32
    by_kind = defaultdict(list)
    for out, a, b in zip(outputs, list_of_a, list_of_b, strict=True):
        shape, n = a.shape, b.size(1)
        if not (shape[0] and n):
            continue
        on_boundaries = is_half and (a.data_ptr() | b.data_ptr()) % PACK_BYTES == 0
        while not (found := member(shape, a.stride(), n, b.stride(), on_boundaries)):
            a, b, on_boundaries = _with_a_dense_side(a), _with_a_dense_side(b), False
        by_kind[found.kind].append((out, a, b, found.geometry))
    if not by_kind:
        return
    tf32 = not is_half and allows_tf32()
    census = tuple(sorted([(kind, len(members)) for kind, members in by_kind.items()]))
    kernels, multiprocessors = planner(device, algorithm, dtype, tf32, census).config
    by_kernel: defaultdict[Any, list[Any]] = defaultdict(list)
    for kind, members in by_kind.items():
        by_kernel[kernels[kind]] += members
    for out, a, b, _geometry in by_kernel.pop(None, ()):
        run_product((out, None), a, b.mT, None, None, 1.0, 1.0, None, False, None, None)
    for (name, tile_m, tile_n, *_), members in by_kernel.items():
        launch(name, device, members, DTYPE_CODES[dtype], tf32, tile_m, tile_n, multiprocessors)


def _with_a_dense_side(matrix: Tensor) -> Tensor:
    return matrix if 1 in matrix.stride() else matrix.contiguous()


def _reference(list_of_a: list[Tensor], list_of_b: list[Tensor], _: str | None) -> list[Tensor]:
    return [torch.mm(a, b) for a, b in zip(list_of_a, list_of_b, strict=True)]


def _save(ctx: Any, inputs: Any, outputs: list[Tensor]) -> None:
    list_of_a, list_of_b, _ = inputs
    factors, count = (*list_of_a, *list_of_b), len(outputs)
    # For each factor that needs a gradient: its place, and whether it is column-major.
    ctx.wanted = [(i, t.stride(1) != 1) for i, t in enumerate(factors) if t.requires_grad]
    # A factor serves only its partner's gradient.
    ctx.save_for_backward(*[factors[i - count] for i, _ in ctx.wanted])
    if len(ctx.wanted) < len(factors):
        learning = {i % count for i, _ in ctx.wanted}
        ctx.mark_non_differentiable(*[out for i, out in enumerate(outputs) if i not in learning])


def _backward(ctx: Any, grads: list[Tensor | None]) -> tuple[Any, ...]:
    count = len(grads)
    asked, lefts, rights = [], [], []
    for (i, transposed), partner in zip(ctx.wanted, ctx.saved_tensors, strict=True):
        if (grad := grads[i % count]) is None:
            continue
        # In the factor's own layout, or autograd would copy it into that.
        pair = (grad.mT, partner) if transposed else (grad, partner.mT)
        left, right = pair if (i < count) != transposed else pair[::-1]
        asked.append((i, transposed))
        lefts.append(left)
        rights.append(right)
    gradients: list[Tensor | None] = [None] * (2 * count)
    if asked:
        results = products.in_backward(lefts, rights, None)
        for (i, transposed), result in zip(asked, results, strict=True):
            gradients[i] = result.mT if transposed else result
    return gradients[:count], gradients[count:], None


products = ListOp(
    "foreach_mm(Tensor[] list_of_a, Tensor[] list_of_b, str? algorithm) -> Tensor[]",
    outputs=_outputs,
    kernel=_kernel,
    reference=_reference,
    gradient=Gradient(_save, _backward),
)


@register_flop_formula(torch.ops.hpc_ops.foreach_mm)
def _flops(a_shapes: list[torch.Size], b_shapes: list[torch.Size], *_: Any, **__: Any) -> int:
    return sum(2 * a.numel() * b[1] for a, b in zip(a_shapes, b_shapes, strict=True))
