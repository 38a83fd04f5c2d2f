"""The rope op, which is its own backward when transposed, and the op for its tables' gradients."""

from typing import Any

import torch
from torch import Tensor

from hpc_ops.rotary import reference
from hpc_ops.rotary.planning import layout_of, planner
from hpc_ops.runtime.errors import bad_argument, check_dtype, check_shape
from hpc_ops.runtime.layout import PACK_BYTES
from hpc_ops.runtime.library import launch
from hpc_ops.runtime.op import Gradient, Op
from hpc_ops.runtime.prepared import Kernel, PreparedOp
from hpc_ops.runtime.routing import FLOAT_DTYPES

Pair = tuple[Tensor, Tensor]


def check_operands(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> None:
    q_shape, k_shape, table = q.shape, k.shape, cos.shape
    if len(q_shape) != 4:
        raise bad_argument("rope", "q", "be [batch, heads, length, size]", f"shape {list(q_shape)}")
    batch, _, length, depth = q_shape
    if len(k_shape) != 4 or k_shape[0] != batch or k_shape[2] != length or k_shape[3] != depth:
        expected = f"have shape [{batch}, heads, {length}, {depth}]"
        raise bad_argument("rope", "k", expected, list(k_shape))
    has_batch = len(table) == 3 and (table[0] == batch or table[0] == 1)
    if not (has_batch or len(table) == 2) or table[-2] != length:
        expected = f"have shape [{length}, channels] or [{batch}, {length}, channels]"
        raise bad_argument("rope", "cos", expected, list(table))
    if table[-1] % 2 or table[-1] > depth:
        expected = f"have an even number of channels, at most the head size of {depth}"
        raise bad_argument("rope", "cos", expected, table[-1])
    check_shape("rope", "sin", sin, table)
    check_dtype("rope", "k", k, q.dtype)
    check_dtype("rope", "sin", sin, cos.dtype)


def _check_for_kernels(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> None:
    check_operands(q, k, cos, sin)
    check_dtype("rope", "q", q, *FLOAT_DTYPES)
    check_dtype("rope", "cos", cos, q.dtype, torch.float32)


def _outputs(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *_: Any) -> Pair:
    _check_for_kernels(q, k, cos, sin)
    return torch.empty_like(q), torch.empty_like(k)


def _prepare(outputs: Pair, *args: Any) -> Kernel:
    q, k, cos, sin, interleaved, transposed, algorithm = args
    device, layout = q.get_device(), layout_of(q, k, *outputs, cos, sin, interleaved)

    def kernel(outputs: Pair, args: tuple[Any, ...]) -> None:
        q, k, cos, sin = args[:4]
        address = (q.data_ptr() | k.data_ptr()) % PACK_BYTES
        table_address = (cos.data_ptr() | sin.data_ptr()) % PACK_BYTES
        walk = planner(device, algorithm, layout, address, table_address).config
        launch("rope", device, q, k, cos, sin, *outputs, transposed, layout, walk)

    return kernel


def _table_outputs(
    q: Tensor, k: Tensor, q_grad: Tensor, k_grad: Tensor, cos: Tensor, _: bool
) -> Pair:
    _check_for_kernels(q, k, cos, cos)
    for name, grad, heads in (("q_grad", q_grad, q), ("k_grad", k_grad, k)):
        check_dtype("rope_table_gradients", name, grad, q.dtype)
        check_shape("rope_table_gradients", name, grad, heads.shape)
    return cos.new_empty(size=cos.shape), cos.new_empty(size=cos.shape)


def _table_kernel(
    outputs: Pair,
    q: Tensor,
    k: Tensor,
    q_grad: Tensor,
    k_grad: Tensor,
    cos: Tensor,
    interleaved: bool,
) -> None:
    if cos.numel():
        layout = layout_of(q, k, q_grad, k_grad, *outputs, interleaved)
        launch("rope_table_gradients", q.get_device(), q, k, q_grad, k_grad, *outputs, layout)


_table_gradients = Op(
    "rope_table_gradients(Tensor q, Tensor k, Tensor q_grad, Tensor k_grad, Tensor cos,"
    " bool interleaved) -> (Tensor, Tensor)",
    outputs=_table_outputs,
    kernel=_table_kernel,
    reference=reference.table_gradients,
)


def _save(ctx: Any, inputs: Any, _: Pair) -> None:
    q, k, cos, sin, ctx.interleaved, ctx.transposed = inputs[:6]
    ctx.save_for_backward(cos, sin, *((q, k) if cos.requires_grad or sin.requires_grad else ()))


def _backward(ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
    cos, sin, *heads = ctx.saved_tensors
    needs, grads = ctx.needs_input_grad, list(upstream)
    for side in (0, 1):
        if upstream[side] is None:  # An unused output counts as one without heads.
            grads[side] = upstream[1 - side].narrow(1, 0, 0)
            if heads:
                heads[side] = heads[side].narrow(1, 0, 0)
    results: list[Tensor | None] = [None] * 7
    if needs[0] or needs[1]:
        turned = rotation.in_backward(*grads, cos, sin, ctx.interleaved, not ctx.transposed, None)
        results[:2] = (None if g is None else t for g, t in zip(upstream, turned, strict=True))
    if needs[2] or needs[3]:
        operands = (*grads, *heads) if ctx.transposed else (*heads, *grads)
        results[2:4] = _table_gradients.in_backward(*operands, cos, ctx.interleaved)
    return tuple(results)


rotation: Op = PreparedOp(
    "rope(Tensor q, Tensor k, Tensor cos, Tensor sin, bool interleaved, bool transposed,"
    " str? algorithm) -> (Tensor, Tensor)",
    outputs=_outputs,
    prepare=_prepare,
    reference=reference.rotate,
    gradient=Gradient(_save, _backward),
)
