"""The ops of linear_cross_entropy.

Besides the loss, forward returns the tensors of `Saved`. Backward goes by which of them are empty.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from hpc_ops.loss import strategies
from hpc_ops.loss.chunks import Chunk, chunks
from hpc_ops.loss.problem import (
    NAME,
    SCHEMA,
    Gradients,
    Problem,
    reference_gradients,
    reference_loss,
)
from hpc_ops.loss.scaling import scale
from hpc_ops.probability.loss_ops import REDUCTIONS
from hpc_ops.probability.plans import SUBTOTALS
from hpc_ops.runtime import plans
from hpc_ops.runtime.errors import check_dtype, check_shape
from hpc_ops.runtime.layout import DTYPE_CODES, aligned_copy
from hpc_ops.runtime.library import launch
from hpc_ops.runtime.op import Gradient, Op
from hpc_ops.runtime.routing import FLOAT_DTYPES

_BACKWARD = f"{NAME}_backward"
# No gradient of a logit is above 1, and a typical one would be subnormal in fp16.
_HEADROOM = {torch.float16: 2.0**15, torch.bfloat16: 1.0, torch.float32: 1.0}


class Saved(NamedTuple):
    """All but the divisor are flat, and none has seen the loss's gradient or the divisor."""

    divisor: Tensor
    logits_grad: Tensor
    x_grad: Tensor
    weight_grad: Tensor
    bias_grad: Tensor

    @property
    def algorithm(self) -> str:
        if self.logits_grad.numel():
            return "kept"
        return "early" if any(gradient.numel() for gradient in self[2:]) else "recomputed"

    def gradients(self, problem: Problem) -> Gradients:
        pairs = zip(self[2:], problem.gradient_shapes, strict=True)
        return tuple(None if shape is None else flat.view(shape) for flat, shape in pairs)


def _outputs(*args: Any) -> tuple[Tensor, ...]:
    problem, (dtype, algorithm) = Problem(*args[:-2]), args[-2:]
    problem.check()
    x = problem.x
    loss = x.new_empty(x.shape[:1] if problem.reduction == "none" else (), dtype=dtype)
    check_dtype(NAME, "dtype", loss, *FLOAT_DTYPES)
    strategies.check(problem, algorithm)
    is_early = algorithm == "early"
    gradients = (
        x.new_empty(math.prod(shape) if is_early and shape is not None else 0, dtype=wide)
        for shape, wide in zip(
            problem.gradient_shapes, strategies.early_dtypes(x.dtype), strict=True
        )
    )
    logits_grad = x.new_empty(x.shape[0] * problem.weight.shape[0] if algorithm == "kept" else 0)
    return loss, x.new_empty((), dtype=torch.float32), logits_grad, *gradients


def _kernel(outputs: tuple[Tensor, ...], *args: Any) -> None:
    problem, loss, saved = Problem(*args[:-2]), outputs[0], Saved(*outputs[1:])
    problem.check_classes()
    x, tokens, algorithm = problem.x, problem.x.shape[0], saved.algorithm
    if tokens == 0:
        for output in outputs:
            output.fill_(math.nan if output is loss and problem.reduction == "mean" else 0)
        return
    if plans.is_watched():
        plans.report(strategies.plan(problem, algorithm), lambda: strategies.rivals(problem))
    sums = x.new_empty(SUBTOTALS + tokens, 2, dtype=torch.float32)
    terms = sums[SUBTOTALS:]
    if algorithm == "kept":
        Chunk(problem, slice(0, tokens), saved.logits_grad).differentiate(terms, 1.0)
    else:
        x_grad, *sums_over_tokens = saved.gradients(problem) if algorithm == "early" else [None] * 3
        headroom = _HEADROOM[x.dtype]
        for chunk in chunks(problem):
            chunk.differentiate(terms, headroom)
            own_rows = None if x_grad is None else x_grad[chunk.tokens]
            chunk.backpropagate((own_rows, *sums_over_tokens), 1 / headroom)
    if problem.reduction == "none":
        loss.copy_(terms[:, 0])
        saved.divisor.fill_(1)
    else:
        reduction, out = REDUCTIONS[problem.reduction], (loss, DTYPE_CODES[loss.dtype])
        launch("total_loss", x.get_device(), sums, tokens, reduction, out, saved.divisor)


def _reference(*args: Any) -> tuple[Tensor, ...]:
    """Backward's reference reads only the problem, so zeros serve for what is saved."""
    problem = Problem(*args[:-2])
    problem.check_classes()
    return *reference_loss(problem, args[-2]), *map(torch.zeros_like, _outputs(*args)[2:])


def _split(rest: Sequence[Any]) -> tuple[Saved, Problem]:
    count = len(Saved._fields)
    return Saved(*rest[:count]), Problem(*rest[count:])


def _backward_outputs(grad: Tensor, *rest: Any) -> Gradients:
    saved, problem = _split(rest)
    problem.check()
    x = problem.x
    check_shape(_BACKWARD, "grad", grad, x.shape[:1] if problem.reduction == "none" else ())
    check_dtype(_BACKWARD, "grad", grad, *FLOAT_DTYPES)
    check_shape(_BACKWARD, "divisor", saved.divisor, ())
    dtypes = torch.float32, x.dtype, *strategies.early_dtypes(x.dtype)
    for name, tensor, dtype in zip(Saved._fields, saved, dtypes, strict=True):
        check_dtype(_BACKWARD, name, tensor, dtype)
    return tuple(
        None if shape is None else x.new_empty(*shape) for shape in problem.gradient_shapes
    )


def _backward_kernel(gradients: Gradients, grad: Tensor, *rest: Any) -> None:
    saved, problem = _split(rest)
    problem.check_classes()
    tokens, algorithm = problem.x.shape[0], saved.algorithm
    if tokens == 0:
        for gradient in gradients:
            if gradient is not None:
                gradient.zero_()
        return
    # A factor for each token, or one for all. If no token counts, the gradients are zero.
    if problem.reduction == "none":
        is_ignored = problem.target.long() == problem.ignore_index
        scales = grad.float().masked_fill(is_ignored, 0).contiguous()
    else:
        scales = grad / saved.divisor.clamp(min=1)
    if algorithm == "kept":
        check_shape(
            _BACKWARD, "logits_grad", saved.logits_grad, (tokens * problem.weight.shape[0],)
        )
        chunk = Chunk(problem, slice(0, tokens), aligned_copy(saved.logits_grad))
        chunk.backpropagate(gradients, scales=scales)
    elif algorithm == "early":
        for gradient, early in zip(gradients, saved.gradients(problem), strict=True):
            if gradient is not None and early is not None:
                scale(gradient, early, scales)
    else:
        _recompute(gradients, problem, scales.expand(tokens))


def _recompute(gradients: Gradients, problem: Problem, scales: Tensor) -> None:
    """As forward's early gradients, with each token's scale relative to the largest."""
    dtype, headroom = problem.x.dtype, _HEADROOM[problem.x.dtype]
    largest = scales.abs().nan_to_num(0, 0).amax(0).clamp(min=torch.finfo(scales.dtype).tiny)
    relative, terms = scales / largest, scales.new_empty(len(scales), 2)
    x_grad, *others = gradients
    x_dtype, *sum_dtypes = strategies.early_dtypes(dtype)
    totals = [
        g if g is None or g.dtype == wide else torch.empty_like(g, dtype=wide)
        for g, wide in zip(others, sum_dtypes, strict=True)
    ]
    for chunk in chunks(problem):
        chunk.differentiate(terms, headroom, relative)
        if x_grad is None:
            chunk.backpropagate((None, *totals), 1 / headroom)
            continue
        out = x_grad[chunk.tokens]
        unscaled = out if x_dtype == dtype else torch.empty_like(out, dtype=x_dtype)
        chunk.backpropagate((unscaled, *totals), 1 / headroom)
        scale(out, unscaled, largest)
    for gradient, total in zip(others, totals, strict=True):
        if gradient is not None and total is not None:
            scale(gradient, total, largest)


backward = Op(
    f"{_BACKWARD}(Tensor grad, Tensor {', Tensor '.join(Saved._fields)}, {SCHEMA}) "
    "-> (Tensor?, Tensor?, Tensor?)",
    outputs=_backward_outputs,
    kernel=_backward_kernel,
    reference=lambda grad, *rest: reference_gradients(grad, _split(rest)[1]),
)


def _save(ctx: Any, inputs: tuple[Any, ...], outputs: tuple[Tensor, ...]) -> None:
    problem = Problem(*inputs[:-2])
    ctx.mark_non_differentiable(*outputs[1:])
    ctx.save_for_backward(*outputs[1:], *problem[:4])
    ctx.options, ctx.wanted = problem[4:-1], problem.wanted


def _backward(ctx: Any, grad: Tensor, *_: Tensor | None) -> tuple[Tensor | None, ...]:
    wanted = [*ctx.needs_input_grad[:3]]
    saved, problem = _split((*ctx.saved_tensors, *ctx.options, wanted))
    # A program that was exported with other tensors frozen has not computed these.
    if any(want and not foreseen for want, foreseen in zip(wanted, ctx.wanted, strict=True)):
        saved = Saved(*saved[:2], *(flat.new_empty(0) for flat in saved[2:]))
    return *backward.in_backward(grad, *saved, *problem), *[None] * 8


forward = Op(
    f"{NAME}({SCHEMA}, ScalarType dtype, str algorithm) "
    f"-> (Tensor{', Tensor' * len(Saved._fields)})",
    outputs=_outputs,
    kernel=_kernel,
    reference=_reference,
    gradient=Gradient(_save, _backward),
)


@register_flop_formula(torch.ops.hpc_ops.linear_cross_entropy)
def _flops(x_shape: torch.Size, weight_shape: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * x_shape.numel() * weight_shape[0]


@register_flop_formula(torch.ops.hpc_ops.linear_cross_entropy_backward)
def _backward_flops(_: torch.Size, *rest: Any, **__: Any) -> int:
    """As for the formula: the gradients' products count here, whenever they ran."""
    shapes: Any = _split(rest)[1]
    return sum(shapes.wanted[:2]) * 2 * shapes.x.numel() * shapes.weight[0]
