"""Turns an op's signature into a problem, and its arguments into a call that runs by its plan."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hpc_ops.attention import masks, operands
from hpc_ops.attention.inputs import DROPOUT_KEY, MAX_DEPTH, UNBOUNDED, Inputs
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
from hpc_ops.runtime.errors import bad_argument, check_dtype
from hpc_ops.runtime.layout import DTYPE_CODES, round_up
from hpc_ops.runtime.prepared import Kernel
from hpc_ops.runtime.routing import FLOAT_DTYPES

# Counts of tiles are 32-bit.
_MAX_ROWS = 2**33
# Of an atomic sum in fp32 that stays as accurate as fp32 slopes are.
_MOST_TERMS = 64
_NOT_PACKED = None, None
SAVED = len(Saved._fields)


def prepare_forward(outputs: Outputs, *args: Any) -> Kernel:
    inputs = Inputs(*args)
    if not _has_scores(inputs):
        return _attend_to_nothing
    device, problem, algorithm = inputs.q.get_device(), _problem(inputs), inputs.algorithm
    call = _caller(device, inputs, problem)
    target = operands.target(outputs[0], problem.size.value_depth)

    def kernel(outputs: Outputs, args: tuple[Any, ...]) -> None:
        out, lse, peaks = outputs
        plan, written = forward_planner(device, algorithm, problem), target(out)
        plan.config.run(device, call(args, written, lse, peaks))
        operands.settle(out, written)

    return kernel


def _attend_to_nothing(outputs: Outputs, args: tuple[Any, ...]) -> None:
    (out, lse, _), sinks = outputs, Inputs(*args).sinks
    out.zero_()
    lse.fill_(-math.inf)
    if sinks is not None:
        lse.copy_(sinks[:, None])


def prepare_backward(outputs: tuple[Any, ...], *args: Any) -> Kernel:
    saved, inputs = Saved(*args[:SAVED]), Inputs(*args[SAVED:])
    if not _has_scores(inputs):
        return _differentiate_nothing
    device, wants_mask_grad = inputs.q.get_device(), saved.wants_mask_grad
    problems = [_problem(inputs, deterministic, wants_mask_grad) for deterministic in (False, True)]
    algorithm = inputs.algorithm
    size, call = problems[0].size, _caller(device, inputs, problems[0])
    out_source, grad_source = (
        operands.source(t, size.value_depth) for t in (saved.out, saved.grad)
    )
    q_target, k_target = (operands.target(t, size.depth) for t in outputs[:2])
    v_target = operands.target(outputs[2], size.value_depth)

    def kernel(outputs: tuple[Any, ...], args: tuple[Any, ...]) -> None:
        q_grad, k_grad, v_grad, mask_grad, sinks_grad = outputs
        grad, lse_grad, out, lse, peaks, _ = args[:SAVED]
        deterministic = torch.are_deterministic_algorithms_enabled()
        plan = backward_planner(device, algorithm, problems[deterministic])
        lse = lse.contiguous()
        lse_grad = lse_grad if lse_grad is None else lse_grad.contiguous()
        peaks = peaks if peaks is None else peaks.contiguous()
        deltas = None if sinks_grad is None else torch.empty_like(lse)
        sums = None
        if mask_grad is not None:
            # Atomic sums do not repeat, so each score then gets a place of its own.
            rows = lse.shape if deterministic else mask_grad.shape[:3]
            is_long = out.dtype == torch.float32 and lse.numel() > _MOST_TERMS * math.prod(rows)
            dtype = torch.float64 if is_long else torch.float32
            sums = lse.new_zeros(*rows, round_up(size.keys, 4), dtype=dtype)[..., : size.keys]
        planes = masks.NO_PLANES if sums is None else masks.planes(sums)
        forward = call(args[SAVED:], out_source(out), lse, peaks)
        q, k, v = q_target(q_grad), k_target(k_grad), v_target(v_grad)
        plan.config.run(
            device, BackwardCall(forward, grad_source(grad), lse_grad, q, k, v, planes, deltas)
        )
        operands.settle(q_grad, q)
        operands.settle(k_grad, k)
        operands.settle(v_grad, v)
        if sums is not None:
            mask_grad.copy_(sums.sum_to_size(mask_grad.shape))
        if deltas is not None:
            _differentiate_sinks(sinks_grad, args, deltas)

    return kernel


def _differentiate_nothing(outputs: tuple[Any, ...], args: tuple[Any, ...]) -> None:
    for gradient in outputs:
        if gradient is not None:
            gradient.zero_()
    sinks_grad, lse_grad = Gradients(*outputs).sinks, Saved(*args[:SAVED]).lse_grad
    if sinks_grad is not None and lse_grad is not None:
        _differentiate_sinks(sinks_grad, args, -lse_grad)


def _differentiate_sinks(gradient: Tensor, args: tuple[Any, ...], deltas: Tensor) -> None:
    lse, sinks = Saved(*args[:SAVED]).lse, Inputs(*args[SAVED:]).sinks
    assert sinks is not None
    shares = (sinks[:, None] - lse).exp_().mul_(deltas)
    gradient.copy_(shares.masked_fill_(lse.isneginf(), 0).sum((0, 2)).neg_())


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
    alters_scores = mask is not None or bool(inputs.softcap) or not inputs.score_scale > 0
    return Problem(
        Size(batch, heads, kv_heads, queries, keys, *depths),
        q.dtype,
        _band(inputs, queries, keys),
        longest,
        None if mask is None else mask.dtype,
        alters_scores or bool(inputs.dropout_p),
        deterministic,
        wants_mask_grad,
        bool(inputs.dropout_p),
        bool(inputs.softcap),
        bool(inputs.dropout_p) and not alters_scores,
    )


def _band(inputs: Inputs, queries: int, keys: int) -> Band:
    left, right = inputs.left, inputs.right
    most_left, most_right = (keys, queries) if inputs.bottom_right else (queries, keys)
    return Band(
        FAR if left == UNBOUNDED or left >= most_left - 1 else left,
        FAR if right == UNBOUNDED or right >= most_right - 1 else right,
        inputs.bottom_right,
    )


def _caller(device: int, inputs: Inputs, problem: Problem) -> Callable[..., Call]:
    """Fills a call from the forward op's arguments and outputs."""
    size, band, dtype = problem.size, problem.band, DTYPE_CODES[problem.dtype]
    q_source, k_source = (operands.source(t, size.depth) for t in (inputs.q, inputs.k))
    v_source = operands.source(inputs.v, size.value_depth)
    scale, softcap = inputs.score_scale, inputs.softcap or 0.0
    threshold, rescale = round(inputs.dropout_p * DROPOUT_LEVELS), dropout_rescale(inputs.dropout_p)

    def call(args: tuple[Any, ...], out: Heads, lse: Tensor, peaks: Tensor | None) -> Call:
        q, k, v, mask, sinks, query_offsets, key_offsets = args[:7]
        scoring = (
            scale,
            softcap,
            band,
            masks.NO_MASK if mask is None else masks.prepared(device, mask, size),
            None if sinks is None else sinks.float().contiguous(),
            (args[DROPOUT_KEY], threshold, rescale),
        )
        offsets = (
            _NOT_PACKED
            if query_offsets is None
            else (operands.offsets(query_offsets), operands.offsets(key_offsets))
        )
        return Call(
            q_source(q), k_source(k), v_source(v), out, lse, peaks, size, offsets, scoring, dtype
        )

    return call
