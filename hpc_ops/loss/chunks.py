"""The work on a run of tokens: their logits, the loss, its gradient, and the products of that."""

from collections.abc import Iterator

import torch
from torch import Tensor

from hpc_ops.gemm.execution import run_product
from hpc_ops.loss.problem import Gradients, Problem
from hpc_ops.loss.scaling import scale
from hpc_ops.loss.strategies import chunk_rows
from hpc_ops.probability.plans import propose_in_place
from hpc_ops.reduction.operands import workspace
from hpc_ops.runtime.layout import DTYPE_CODES, PACK_BYTES
from hpc_ops.runtime.library import launch
from hpc_ops.runtime.planner import Planner

# kTokenBytes of csrc/loss/logits_to_gradient.h.
_TOKEN_BYTES = 48
# An odd vocabulary is cut at a multiple of this, unless it is so small that a copy costs less.
_LINE_CLASSES, _FEWEST_CUT_CLASSES = 64, 1024

_planner = Planner("linear_cross_entropy_rows", propose_in_place)


class Chunk:
    """The logits of some tokens, or their gradient, at the start of a flat `memory`.

    The last classes of an odd vocabulary make a second matrix. The rows of the first are then
    aligned, and the products use it as it lies.
    """

    def __init__(self, problem: Problem, tokens: slice, memory: Tensor) -> None:
        self.problem, self.tokens, self.x = problem, tokens, _rows(problem.x, tokens)
        rows, classes = self.x.shape[0], problem.weight.shape[0]
        cut = classes
        if classes * memory.itemsize % PACK_BYTES and classes >= _FEWEST_CUT_CLASSES:
            cut -= classes % _LINE_CLASSES
        self.parts = [
            (
                slice(start, end),
                _rows(memory, slice(rows * start, rows * end)).view(rows, end - start),
            )
            for start, end in ((0, cut), (cut, classes))
            if start < end
        ]

    def differentiate(self, terms: Tensor, boost: float, scales: Tensor | None = None) -> None:
        """Fills the chunk with the scaled gradient of its logits, and `terms` with their losses."""
        _, weight, bias, target, ignore_index, smoothing, softcap, *_ = self.problem
        for classes, logits in self.parts:
            addend = None if bias is None else _rows(bias, classes)
            _multiply(logits, self.x, _rows(weight, classes), addend)
        logits, rest = self.parts[0][1], self.parts[1][1] if self.parts[1:] else None
        (rows, width), device = logits.shape, logits.get_device()
        plan = _planner(device, None, rows, width, logits.itemsize)
        fields = (
            logits,
            rest,
            width,
            weight.shape[0] - width,
            _rows(target, self.tokens).long().contiguous(),
            ignore_index,
            1 - smoothing,
            smoothing / weight.shape[0],
            softcap or 0.0,
            boost,
            None if scales is None else _rows(scales, self.tokens),
            _rows(terms, self.tokens),
        )
        scratch = logits.new_empty(rows * _TOKEN_BYTES, dtype=torch.uint8), workspace(plan, logits)
        dtype = DTYPE_CODES[logits.dtype]
        launch("logits_to_gradient", device, fields, dtype, *scratch, plan.config)

    def backpropagate(
        self, gradients: Gradients, alpha: float = 1.0, scales: Tensor | None = None
    ) -> None:
        """Writes these tokens' share of the gradients, with each token's multiplied by `scales`.

        The first has only these tokens' rows. Chunks after the first add to the others, which
        then have the dtypes of `early_dtypes`.
        """
        x_grad, weight_grad, bias_grad = gradients
        if x_grad is not None:
            addend = None
            for classes, slopes in reversed(self.parts):
                total = torch.empty_like(x_grad) if classes.start else x_grad
                _multiply(
                    total, slopes, _rows(self.problem.weight, classes).mT, None, addend, alpha
                )
                addend = total
            if scales is not None:
                scale(x_grad, x_grad, scales)
        x, adds = self.x, bool(self.tokens.start)
        if weight_grad is not None:
            scaled = x if scales is None else scale(x.new_empty(*x.shape), x, scales)
            for classes, slopes in self.parts:
                out = _rows(weight_grad, classes)
                _multiply(out, slopes.mT, scaled.mT, None, out if adds else None, alpha)
        if bias_grad is not None:
            row = x.new_ones(1, len(x)) if scales is None else scales.expand(1, len(x)).to(x.dtype)
            for classes, slopes in self.parts:
                out = bias_grad[None, classes]
                part = torch.empty_like(out, dtype=torch.float32) if out.itemsize == 8 else out
                _multiply(part, row, slopes.mT, None, None, alpha)
                if part is not out:
                    (out.add_ if adds else out.copy_)(part)


def chunks(problem: Problem) -> Iterator[Chunk]:
    """All of them share one memory."""
    tokens, rows = problem.x.shape[0], chunk_rows(problem)
    memory = problem.x.new_empty(min(rows, tokens) * problem.weight.shape[0])
    for start in range(0, tokens, rows):
        yield Chunk(problem, slice(start, start + rows), memory)


def _rows(tensor: Tensor, rows: slice) -> Tensor:
    """Most calls have one chunk, of one part, and a view costs microseconds of host time."""
    return tensor if rows.start == 0 and rows.stop >= tensor.shape[0] else tensor[rows]


def _multiply(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    alpha: float = 1.0,
) -> None:
    out_dtype = None if out.dtype == x.dtype else out.dtype
    run_product((out, None), x, weight, bias, residual, alpha, 1.0, None, False, out_dtype, None)
