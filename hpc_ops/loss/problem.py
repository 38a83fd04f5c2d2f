"""The arguments that the forward and backward ops share, and their meaning in stock torch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hpc_ops.probability import loss_reference
from hpc_ops.probability.loss_ops import MAX_CLASSES, REDUCTIONS
from hpc_ops.runtime.errors import bad_argument, check_choice, check_dtype, check_shape
from hpc_ops.runtime.routing import FLOAT_DTYPES

NAME = "linear_cross_entropy"
SCHEMA = (
    "Tensor x, Tensor weight, Tensor? bias, Tensor target, SymInt ignore_index, float smoothing, "
    "float? softcap, str reduction, bool[] wanted"
)

# Of x, the weight and the bias.
Gradients = tuple[Tensor | None, ...]


class Problem(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    target: Tensor
    ignore_index: int
    smoothing: float
    softcap: float | None
    reduction: str
    # Whether x, the weight and the bias each need a gradient.
    wanted: Sequence[bool]

    @property
    def gradient_shapes(self) -> list[Sequence[int] | None]:
        shapes = self.x.shape, self.weight.shape, self.weight.shape[:1]
        return [shape if want else None for shape, want in zip(shapes, self.wanted, strict=True)]

    def check(self) -> None:
        x, weight, bias, target, _, smoothing, softcap, reduction, wanted = self
        check_choice(NAME, "reduction", reduction, tuple(REDUCTIONS))
        check_dtype(NAME, "input", x, *FLOAT_DTYPES)
        if x.dim() != 2 or weight.dim() != 2 or weight.shape[1] != x.shape[1]:
            expected = f"have shape [classes, {x.shape[-1]}], to suit `input`"
            raise bad_argument(NAME, "weight", expected, list(weight.shape))
        check_dtype(NAME, "weight", weight, x.dtype)
        if bias is not None:
            check_shape(NAME, "bias", bias, weight.shape[:1])
            check_dtype(NAME, "bias", bias, x.dtype)
        check_shape(NAME, "target", target, x.shape[:1])
        check_dtype(NAME, "target", target, torch.int64, torch.uint8)
        if not 0 <= smoothing <= 1:
            raise bad_argument(NAME, "label_smoothing", "be from 0 to 1", smoothing)
        check_softcap(softcap)
        if len(wanted) != 3:
            raise bad_argument(NAME, "wanted", "have 3 flags", wanted)

    def check_classes(self) -> None:
        classes = self.weight.shape[0]
        if not 0 < classes <= MAX_CLASSES:
            raise bad_argument(NAME, "weight", f"have from 1 to {MAX_CLASSES} rows", classes)


def check_softcap(softcap: float | None) -> None:
    if softcap is not None and not 1e-30 <= softcap <= 1e30:
        raise bad_argument(NAME, "softcap", "be None, or from 1e-30 to 1e30", softcap, ValueError)


def soft_capped(logits: Tensor, softcap: float | None) -> Tensor:
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)


def reference_loss(problem: Problem, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The loss and its divisor."""
    loss, summaries = loss_reference.forward(_on_logits(problem), dtype)
    return loss, summaries[-1]


def reference_gradients(grad: Tensor, problem: Problem) -> Gradients:
    on_logits = _on_logits(problem)
    slopes = loss_reference.logits_gradient(grad, on_logits)
    if problem.softcap is not None:
        slopes = slopes * (1 - (on_logits.x / problem.softcap) ** 2)
    x, weight, wanted = problem.x, problem.weight, problem.wanted
    return (
        (slopes @ weight.float()).to(x.dtype) if wanted[0] else None,
        (slopes.mT @ x.float()).to(x.dtype) if wanted[1] else None,
        slopes.sum(0).to(x.dtype) if wanted[2] else None,
    )


def _on_logits(problem: Problem) -> loss_reference.Problem:
    x, weight, bias, target, ignore_index, smoothing, softcap, reduction, _ = problem
    logits = x.float() @ weight.float().mT
    logits = soft_capped(logits if bias is None else logits + bias, softcap)
    return loss_reference.Problem(logits, target, None, 1, ignore_index, smoothing, reduction)
