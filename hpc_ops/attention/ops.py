"""The forward and the backward op behind every kind of attention but decoding."""

from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, _SetExcludeDispatchKeyGuard
from torch.utils.flop_counter import register_flop_formula

from hpc_ops.attention.execution import SAVED, prepare_backward, prepare_forward
from hpc_ops.attention.inputs import DROPOUT_KEY, SCHEMA, Inputs, check_inputs
from hpc_ops.attention.planning import ALGORITHMS
from hpc_ops.attention.problem import Gradients, Saved
from hpc_ops.attention.reference import Outputs, attend
from hpc_ops.runtime.errors import check_dtype, check_shape
from hpc_ops.runtime.op import Gradient
from hpc_ops.runtime.planner import without_config
from hpc_ops.runtime.prepared import PreparedOp

_VARYING = "seed", "offset"
# The tensors among the arguments are the first few, and the key.
_TENSORS, _KEY = Inputs._fields.index("max_seqlen_q"), DROPOUT_KEY.start
_NO_GRADIENTS = (None,) * (len(Inputs._fields) - len(Gradients._fields))


def empty_heads(like: Tensor, depth: int) -> Tensor:
    """Heads that were split off a projection are merged again without a copy."""
    batch, heads, length, _ = like.shape
    if like.stride(1) < like.stride(2):
        strides = length * heads * depth, depth, heads * depth, 1
        return like.new_empty_strided((batch, heads, length, depth), strides)
    return like.new_empty(size=(batch, heads, length, depth))


def _outputs(*args: Any) -> Outputs:
    inputs = Inputs(*args)
    check_inputs("attention", inputs)
    lse = inputs.q.new_empty(size=inputs.q.shape[:3], dtype=torch.float32)
    peaks = torch.empty_like(lse) if inputs.has_bias else None
    return empty_heads(inputs.q, inputs.v.shape[3]), lse, peaks


def _backward_outputs(*args: Any) -> Gradients:
    saved, inputs = Saved(*args[:SAVED]), Inputs(*args[SAVED:])
    q, k, v, mask, sinks = inputs[:5]
    check_inputs("attention_backward", inputs)
    rows = (*q.shape[:3],)
    for name, tensor in zip(Saved._fields, saved[:-1], strict=False):
        if isinstance(tensor, Tensor):
            wide = name in ("grad", "out")
            check_dtype("attention_backward", name, tensor, q.dtype if wide else torch.float32)
            check_shape("attention_backward", name, tensor, (*rows, v.shape[3]) if wide else rows)
    return Gradients(
        empty_heads(q, q.shape[3]),
        empty_heads(k, k.shape[3]),
        empty_heads(v, v.shape[3]),
        mask.new_empty(mask.shape) if mask is not None and saved.wants_mask_grad else None,
        None if sinks is None else sinks.new_empty(sinks.shape),
    )


def _backward_reference(*args: Any) -> tuple[Tensor | None, ...]:
    saved, inputs = Saved(*args[:SAVED]), Inputs(*args[SAVED:])
    twice = torch.is_grad_enabled() and torch._C._any_requires_grad(*args)
    # The dispatcher turns autograd off inside an op.
    with _SetExcludeDispatchKeyGuard(DispatchKey.AutogradFunctionality, False), torch.enable_grad():
        sources: dict[str, Any] = {
            name: tensor.clone()
            if twice and tensor.requires_grad
            else tensor.detach().requires_grad_()
            for name, tensor in zip(Gradients._fields, inputs[:5], strict=True)
            if isinstance(tensor, Tensor) and (name != "mask" or saved.wants_mask_grad)
        }
        out, lse, _ = attend(inputs._replace(**sources))
        upstream = saved.grad, torch.zeros_like(lse) if saved.lse_grad is None else saved.lse_grad
        found = torch.autograd.grad((out, lse), [*sources.values()], upstream, create_graph=twice)
    gradients = dict(zip(sources, found, strict=True))
    return tuple(gradients.get(name) for name in Gradients._fields)


attention_backward = PreparedOp(
    "attention_backward(Tensor grad, Tensor? lse_grad, Tensor out, Tensor lse, Tensor? peaks, "
    f"bool wants_mask_grad, {SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor?, Tensor?)",
    outputs=lambda *args: tuple(_backward_outputs(*args)),
    prepare=prepare_backward,
    varying=_VARYING,
    reference=_backward_reference,
)


def _save(ctx: Any, inputs: Any, outputs: Outputs) -> None:
    ctx.save_for_backward(*outputs, *inputs[:_TENSORS], inputs[_KEY])
    ctx.constants = inputs[_TENSORS:_KEY], inputs[_KEY + 1 :]


def _backward(ctx: Any, grad: Tensor | None, lse_grad: Tensor | None, _: Any) -> tuple[Any, ...]:
    out, lse, peaks, *tensors, key = ctx.saved_tensors
    options, (seed, offset, algorithm) = ctx.constants
    # A specialist may not take the backward pass of every problem whose forward pass it takes.
    algorithm = without_config(algorithm)
    algorithm = algorithm if algorithm in ALGORITHMS else None
    grad = torch.zeros_like(out) if grad is None else grad
    saved = grad, lse_grad, out, lse, peaks, ctx.needs_input_grad[3]
    gradients = attention_backward.in_backward(
        *saved, *tensors, *options, key, seed, offset, algorithm
    )
    return *gradients, *_NO_GRADIENTS


attention = PreparedOp(
    f"attention({SCHEMA}) -> (Tensor, Tensor, Tensor?)",
    outputs=_outputs,
    prepare=prepare_forward,
    varying=_VARYING,
    reference=lambda *args: attend(Inputs(*args)),
    gradient=Gradient(_save, _backward),
)


def _pairs(q: torch.Size, k: torch.Size, offsets: torch.Size | None, longest: int) -> int:
    """Like torch's formulas, this counts hidden keys too."""
    return q[0] * q[1] * q[2] * (k[2] if offsets is None else longest)


@register_flop_formula(torch.ops.hpc_ops.attention)
def _flops(*shapes: Any, **_: Any) -> int:
    q, k, v, _, _, offsets, _, _, longest = shapes[:9]
    return int(2 * _pairs(q, k, offsets, longest) * (q[3] + v[3]))


@register_flop_formula(torch.ops.hpc_ops.attention_backward)
def _backward_flops(*shapes: Any, **_: Any) -> int:
    q, k, v, _, _, offsets, _, _, longest = shapes[SAVED : SAVED + 9]
    return int(2 * _pairs(q, k, offsets, longest) * (3 * q[3] + 2 * v[3]))
