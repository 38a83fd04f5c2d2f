"""Turns an op's arguments into a problem and a call, and runs that by its plan."""

import math

import torch
from torch import Tensor

from hpc_ops.attention import masks, operands
from hpc_ops.attention.inputs import MAX_DEPTH, UNBOUNDED, Inputs
from hpc_ops.attention.planning import backward_planner, forward_planner
from hpc_ops.attention.problem import (
    FAR,
    BackwardCall,
    Band,
    Call,
    Gradients,
    Heads,
    Problem,
    Saved,
    Size,
)
from hpc_ops.attention.reference import DROPOUT_LEVELS, Outputs, dropout_rescale
from hpc_ops.attention.routes.wide import backward_algorithm
from hpc_ops.runtime.errors import bad_argument, check_dtype
from hpc_ops.runtime.layout import DTYPE_CODES, round_up
from hpc_ops.runtime.routing import FLOAT_DTYPES

# Counts of tiles are 32-bit.
_MAX_ROWS = 2**33


def run_forward(outputs: Outputs, inputs: Inputs) -> None:
    out, lse, peaks = outputs
    if not _has_scores(inputs):
        out.zero_()
        lse.fill_(-math.inf)
        if inputs.sinks is not None:
            lse.copy_(inputs.sinks[:, None])
        return
    device, problem = out.get_device(), _problem(inputs)
    plan = forward_planner(device, inputs.algorithm, problem)
    written = operands.target(out, problem.size.value_depth)
    plan.config.run(device, _call(device, inputs, problem, written, lse, peaks))
    operands.settle(out, written)


def run_backward(gradients: Gradients, saved: Saved, inputs: Inputs) -> None:
    lse_grad = saved.lse_grad if saved.lse_grad is None else saved.lse_grad.contiguous()
    deltas = None if inputs.sinks is None else torch.empty_like(saved.lse.contiguous())
    if _has_scores(inputs):
        _run_backward(gradients, saved._replace(lse_grad=lse_grad), inputs, deltas)
    else:
        for gradient in gradients[:4]:
            if gradient is not None:
                gradient.zero_()
        deltas = torch.zeros_like(saved.lse) if lse_grad is None else -lse_grad
    if inputs.sinks is not None and gradients.sinks is not None and deltas is not None:
        shares = (inputs.sinks[:, None] - saved.lse).exp_().mul_(deltas)
        gradients.sinks.copy_(shares.masked_fill_(saved.lse.isneginf(), 0).sum((0, 2)).neg_())


def _run_backward(
    gradients: Gradients, saved: Saved, inputs: Inputs, deltas: Tensor | None
) -> None:
    device, deterministic = inputs.q.get_device(), torch.are_deterministic_algorithms_enabled()
    problem = _problem(inputs, deterministic, saved.wants_mask_grad)
    algorithm = backward_algorithm(inputs.algorithm, problem)
    plan, size = backward_planner(device, algorithm, problem), problem.size
    out, grad = (operands.source(t, size.value_depth) for t in (saved.out, saved.grad))
    peaks = saved.peaks if saved.peaks is None else saved.peaks.contiguous()
    q_grad, k_grad = (operands.target(t, size.depth) for t in (gradients.q, gradients.k))
    written = q_grad, k_grad, operands.target(gradients.v, size.value_depth)
    sums = None
    if gradients.mask is not None:
        # Atomic sums do not repeat, so each score then gets a place of its own.
        planes = inputs.q.shape[:3] if deterministic else gradients.mask.shape[:3]
        sums = saved.lse.new_zeros(*planes, round_up(size.keys, 4))[..., : size.keys]
    forward = _call(device, inputs, problem, out, saved.lse.contiguous(), peaks)
    mask_grad = masks.NO_PLANES if sums is None else masks.planes(sums)
    plan.config.run(
        device, BackwardCall(forward, grad, saved.lse_grad, *written, mask_grad, deltas)
    )
    for gradient, heads in zip(gradients[:3], written, strict=True):
        operands.settle(gradient, heads)
    if sums is not None and gradients.mask is not None:
        gradients.mask.copy_(sums.sum_to_size(gradients.mask.shape))


def _has_scores(inputs: Inputs) -> bool:
    if inputs.cu_seqlens_q is not None and len(inputs.cu_seqlens_q) == 1:
        return False
    return all(inputs.q.shape[:3]) and inputs.k.shape[2] > 0


def _problem(inputs: Inputs, deterministic: bool = False, wants_mask_grad: bool = False) -> Problem:
    q, k, v, mask = inputs[:4]
    check_dtype("attention", "q", q, *FLOAT_DTYPES)
    (batch, heads, queries, _), (_, kv_heads, keys, _) = q.shape, k.shape
    depths = operands.packed_depth(q), operands.packed_depth(v)
    if max(depths) > MAX_DEPTH or max(queries, keys) >= FAR or batch * heads * queries > _MAX_ROWS:
        expected = f"have a head size to {MAX_DEPTH}, a length under 2^29, and 2^33 rows at most"
        raise bad_argument("attention", "q", expected, f"{list(q.shape)} and {list(v.shape)}")
    longest = None
    if inputs.cu_seqlens_q is not None:
        batch, longest = len(inputs.cu_seqlens_q) - 1, (inputs.max_seqlen_q, inputs.max_seqlen_k)
    return Problem(
        Size(batch, heads, kv_heads, queries, keys, *depths),
        q.dtype,
        _band(inputs, queries, keys),
        longest,
        None if mask is None else mask.dtype,
        mask is not None or bool(inputs.dropout_p or inputs.softcap) or not inputs.score_scale > 0,
        deterministic,
        wants_mask_grad,
        bool(inputs.dropout_p),
    )


def _band(inputs: Inputs, queries: int, keys: int) -> Band:
    left, right = inputs.left, inputs.right
    most_left, most_right = (keys, queries) if inputs.bottom_right else (queries, keys)
    return Band(
        FAR if left == UNBOUNDED or left >= most_left - 1 else left,
        FAR if right == UNBOUNDED or right >= most_right - 1 else right,
        inputs.bottom_right,
    )


def _call(
    device: int, inputs: Inputs, problem: Problem, out: Heads, lse: Tensor, peaks: Tensor | None
) -> Call:
    size, dropout_p = problem.size, inputs.dropout_p
    key = inputs.key, inputs.seed, inputs.offset
    scoring = (
        inputs.score_scale,
        inputs.softcap or 0.0,
        problem.band,
        masks.NO_MASK if inputs.mask is None else masks.prepared(device, inputs.mask, size),
        None if inputs.sinks is None else inputs.sinks.float().contiguous(),
        (key, round(dropout_p * DROPOUT_LEVELS), dropout_rescale(dropout_p)),
    )
    return Call(
        operands.source(inputs.q, size.depth),
        operands.source(inputs.k, size.depth),
        operands.source(inputs.v, size.value_depth),
        out,
        lse,
        peaks,
        size,
        (operands.offsets(inputs.cu_seqlens_q), operands.offsets(inputs.cu_seqlens_k)),
        scoring,
        DTYPE_CODES[problem.dtype],
    )
