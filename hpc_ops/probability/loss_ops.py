"""The ops of cross_entropy. Forward saves two floats for each sample, and no probabilities."""

from math import prod
from typing import Any

import torch
from torch import Tensor

from hpc_ops.probability import loss_reference
from hpc_ops.probability.loss_reference import Problem
from hpc_ops.probability.operands import Samples
from hpc_ops.probability.plans import propose_loss, propose_loss_backward
from hpc_ops.probability.softmax_ops import log_softmax
from hpc_ops.reduction.operands import dense_like, workspace
from hpc_ops.reduction.tiling import inherited
from hpc_ops.runtime.errors import bad_argument, check_choice, check_dtype, check_shape
from hpc_ops.runtime.layout import DTYPE_CODES, aligned_copy
from hpc_ops.runtime.library import launch
from hpc_ops.runtime.op import Gradient, Op
from hpc_ops.runtime.planner import Planner
from hpc_ops.runtime.plans import Plan
from hpc_ops.runtime.routing import FLOAT_DTYPES

_NAME = "cross_entropy"
# In the order of `Reduction` in csrc/probability/cross_entropy.h.
REDUCTIONS = {"none": 0, "sum": 1, "mean": 2}
_SUMMARY_FLOATS = 2
MAX_CLASSES = 2**31 - 1
# The fields of `Problem`. `dim` is that of the classes, counted from the front.
_PROBLEM = (
    "Tensor x, Tensor target, Tensor? weight, int dim, SymInt ignore_index, float smoothing, "
    "str reduction"
)


def check_target(x: Tensor, target: Tensor, dim: int) -> tuple[int, ...]:
    """Returns the shape of the samples."""
    shape, given = x.shape, target.shape
    samples = shape[:dim] + shape[dim + 1 :]
    if given == shape and (target.is_floating_point() or len(shape) > 1 or shape[0] != 1):
        if target.dtype not in DTYPE_CODES:
            check_dtype(_NAME, "target", target, *FLOAT_DTYPES)
    elif given == samples or (not samples and given == (1,)):
        if target.dtype != torch.int64:
            check_dtype(_NAME, "target", target, torch.int64, torch.uint8)
    else:
        expected = f"have shape {list(samples)} (classes) or {list(shape)} (probabilities)"
        # torch has another type for a wrong batch size.
        error = ValueError if given[:1] != samples[:1] else RuntimeError
        raise bad_argument(_NAME, "target", expected, list(given), error)
    return samples


def _check(problem: Problem) -> tuple[int, ...]:
    """Returns the shape of the samples."""
    x, target, weight, dim, ignore_index, smoothing, reduction = problem
    if reduction not in REDUCTIONS:
        check_choice(_NAME, "reduction", reduction, REDUCTIONS)
    if x.dtype not in DTYPE_CODES:
        check_dtype(_NAME, "input", x, *FLOAT_DTYPES)
    if not 0 <= dim < x.dim():
        raise bad_argument(_NAME, "input", f"have classes in dimension {dim}", list(x.shape))
    if not 0 <= smoothing <= 1:
        raise bad_argument(_NAME, "label_smoothing", "be from 0 to 1", smoothing)
    samples = check_target(x, target, dim)
    if target.is_floating_point() and ignore_index >= 0:
        raise bad_argument(_NAME, "ignore_index", "be negative with probabilities", ignore_index)
    if weight is not None:
        check_shape(_NAME, "weight", weight, (x.shape[dim],))
        check_dtype(_NAME, "weight", weight, *FLOAT_DTYPES)
    return samples


def _plan(
    planner: Planner, problem: Problem, summaries: Tensor, algorithm: str | None
) -> tuple[Plan, tuple[Any, ...]]:
    """The plan, and `LossProblem` of csrc/probability/cross_entropy.h."""
    x, target, weight, dim, ignore_index, smoothing, reduction = problem
    samples, dtype = Samples(x, dim), x.dtype
    if samples.length > MAX_CLASSES:
        raise bad_argument(_NAME, "input", f"have at most {MAX_CLASSES} classes", samples.length)
    has_labels = not target.is_floating_point()
    widened = not has_labels and target.dtype != dtype
    itemsize = 4 if widened else dtype.itemsize
    plan = planner(
        x.get_device(),
        algorithm,
        samples.outer,
        samples.length,
        samples.inner,
        itemsize,
        2 - has_labels,
    )
    if weight is not None:
        weight = (weight if has_labels and smoothing == 0 else weight.float()).contiguous()
    return plan, (
        samples.rows(x, plan),
        (None, 0) if has_labels else samples.rows(target.float() if widened else target, plan),
        target.long().contiguous() if has_labels else None,
        (weight, 0 if weight is None else DTYPE_CODES[weight.dtype]),
        summaries,
        DTYPE_CODES[dtype],
        widened,
        samples.length,
        ignore_index,
        1 - smoothing,
        smoothing / samples.length,
        REDUCTIONS[reduction],
    )


def _count_summary_floats(samples: tuple[int, ...]) -> int:
    """The last is the divisor of the loss."""
    return _SUMMARY_FLOATS * prod(samples) + 1


def _backward_outputs(grad: Tensor, summaries: Tensor, *rest: Any) -> Tensor:
    problem, op = Problem(*rest[:-1]), "cross_entropy_backward"
    samples = _check(problem)
    check_shape(op, "grad", grad, samples if problem.reduction == "none" else ())
    check_dtype(op, "grad", grad, *FLOAT_DTYPES)
    check_shape(op, "summaries", summaries, (_count_summary_floats(samples),))
    check_dtype(op, "summaries", summaries, torch.float32)
    return dense_like(problem.x)


_plan_backward = Planner("cross_entropy_backward", propose_loss_backward)


def _launch_backward(grad_x: Tensor, grad: Tensor, summaries: Tensor, *rest: Any) -> None:
    if grad_x.numel() == 0:
        return
    plan, fields = _plan(_plan_backward, Problem(*rest[:-1]), aligned_copy(summaries), rest[-1])
    upstream = grad.contiguous(), DTYPE_CODES[grad.dtype]
    launch("cross_entropy_backward", grad.get_device(), fields, upstream, grad_x, plan.config)


# The reference ignores the summaries, so that its derivative in `x` is whole.
cross_entropy_backward = Op(
    f"cross_entropy_backward(Tensor grad, Tensor summaries, {_PROBLEM}, str? algorithm) -> Tensor",
    outputs=_backward_outputs,
    kernel=_launch_backward,
    reference=lambda grad, _, *rest: loss_reference.logits_gradient(grad, Problem(*rest[:-1])),
)


def _outputs(*args: Any) -> tuple[Tensor, Tensor]:
    problem = Problem(*args[:-2])
    x, samples = problem.x, _check(problem)
    loss = x.new_empty(size=samples if problem.reduction == "none" else (), dtype=args[-2])
    if loss.dtype not in DTYPE_CODES:
        check_dtype(_NAME, "dtype", loss, *FLOAT_DTYPES)
    return loss, x.new_empty(_count_summary_floats(samples), dtype=torch.float32)


_plan_forward = Planner(_NAME, propose_loss)


def _launch(outputs: tuple[Tensor, Tensor], *args: Any) -> None:
    problem, (loss, summaries) = Problem(*args[:-2]), outputs
    x = problem.x
    if x.numel() == 0:
        for output, result in zip(
            outputs, loss_reference.forward(problem, loss.dtype), strict=True
        ):
            output.copy_(result)
        return
    plan, fields = _plan(_plan_forward, problem, summaries, args[-1])
    out = loss, DTYPE_CODES[loss.dtype]
    launch("cross_entropy_forward", x.get_device(), fields, out, workspace(plan, x), plan.config)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, target, weight, *constants, _, algorithm = inputs
    if weight is not None and weight.requires_grad and not target.is_floating_point():
        raise bad_argument(_NAME, "weight", "need no gradient with class targets", "requires_grad")
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(output[1], x, target, weight)
    ctx.constants = constants, inherited(algorithm)


def _backward(ctx: Any, grad: Tensor, _: Tensor | None) -> Any:
    summaries, *tensors = ctx.saved_tensors
    constants, algorithm = ctx.constants
    problem, needs = Problem(*tensors, *constants), ctx.needs_input_grad
    grad_x = grad_target = grad_weight = None
    if needs[0]:
        grad_x = cross_entropy_backward.in_backward(grad, summaries, *problem, algorithm)
    if needs[1] or needs[2]:
        grad_target, grad_weight = _probability_gradients(grad, problem, *needs[1:3])
    return grad_x, grad_target, grad_weight, *[None] * 6


def _probability_gradients(
    grad: Tensor, problem: Problem, needs_target: bool, needs_weight: bool
) -> tuple[Tensor | None, Tensor | None]:
    """Of probability targets and their weights, in which the loss is linear."""
    x, target, weight, dim = problem[:4]
    slopes = log_softmax.in_backward(x, dim, True, None) * -loss_reference.spread(grad, problem)
    grad_target = grad_weight = None
    if needs_target:
        factor: Any = 1 - problem.smoothing
        if weight is not None:
            factor = factor * loss_reference.along_classes(weight.float(), problem)
        grad_target = (slopes * factor).to(target.dtype)
    if needs_weight and weight is not None:
        terms = slopes * loss_reference.smoothed(target, problem)
        shape = loss_reference.along_classes(weight, problem).shape
        grad_weight = terms.sum_to_size(shape).flatten().to(weight.dtype)
    return grad_target, grad_weight


# Returns the loss, in `dtype`, and the summaries that backward needs.
cross_entropy = Op(
    f"cross_entropy({_PROBLEM}, ScalarType dtype, str? algorithm) -> (Tensor, Tensor)",
    outputs=_outputs,
    kernel=_launch,
    reference=lambda *args: loss_reference.forward(Problem(*args[:-2]), args[-2]),
    gradient=Gradient(_save, _backward),
)
