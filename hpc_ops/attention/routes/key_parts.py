"""Where few blocks would hold all the keys, several take the same ones and share their queries."""

import torch

from hpc_ops.attention.problem import BackwardCall, Heads, Problem
from hpc_ops.runtime.allocation import scratch
from hpc_ops.runtime.layout import ceil_div, round_up
from hpc_ops.runtime.library import launch

# Fewer would not pay for a block's start and for summing the parts.
_LEAST_PART_ROWS = 256
_STEP_ROWS = 64


def key_parts(resident: int, problem: Problem, tiles: int) -> tuple[int, int]:
    """By head and by row: enough for the resident blocks to have tiles that even out."""
    size = problem.size
    group, wanted = size.heads // size.kv_heads, ceil_div(3 * resident // 2, tiles)
    rows = size.queries if problem.longest is None else problem.longest[0]
    if group * round_up(rows, _STEP_ROWS) <= _LEAST_PART_ROWS:
        return 1, 1
    head_parts = next(n for n in range(min(wanted, group), group + 1) if group % n == 0)
    return head_parts, max(min(wanted // head_parts, rows // _LEAST_PART_ROWS), 1)


def with_scratch(call: BackwardCall, parts: int) -> BackwardCall:
    """Adds room for the deltas, and a head for each part in the gradients of k and v."""
    forward, grad, lse_grad, q_grad, k_grad, v_grad, mask_grad, deltas = call
    device = forward.lse.get_device()
    if deltas is None:
        deltas = scratch(device, forward.lse.numel(), torch.float32)
    if parts > 1:
        k_grad, v_grad = _in_parts(device, k_grad, parts), _in_parts(device, v_grad, parts)
    return BackwardCall(forward, grad, lse_grad, q_grad, k_grad, v_grad, mask_grad, deltas)


def sum_parts(call: BackwardCall, own: BackwardCall, parts: int) -> None:
    if parts > 1:
        forward, k_grad = call.forward, call.k_grad[0]
        k = own.k_grad, call.k_grad, forward.size.depth
        v = own.v_grad, call.v_grad, forward.size.value_depth
        sizes = *k_grad.shape[:3], parts
        launch("attention_key_parts", k_grad.get_device(), k, v, *sizes, forward.dtype)


def _in_parts(device: int, whole: Heads, parts: int) -> Heads:
    batch, heads, rows, depth = whole[0].shape
    span = heads * parts * rows * depth
    return scratch(device, batch * span, whole[0].dtype), span, rows * depth, depth
