"""Where few blocks would hold all the keys, several take the same ones and share their queries."""

import torch
from torch import Tensor

from hpc_ops.attention.problem import BackwardCall, Heads, Problem
from hpc_ops.runtime.layout import ceil_div, round_up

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
    if call.deltas is None:
        call = call._replace(deltas=torch.empty_like(call.forward.lse))
    if parts == 1:
        return call
    return call._replace(k_grad=_in_parts(call.k_grad, parts), v_grad=_in_parts(call.v_grad, parts))


def sum_parts(call: BackwardCall, scratch: BackwardCall, parts: int) -> None:
    if parts > 1:
        for partial, whole in ((scratch.k_grad, call.k_grad), (scratch.v_grad, call.v_grad)):
            torch.sum(partial[0].unflatten(1, (-1, parts)), 2, out=whole[0])


def _in_parts(whole: Heads, parts: int) -> Heads:
    batch, heads, rows, depth = whole[0].shape
    partial: Tensor = whole[0].new_empty(batch, heads * parts, rows, depth)
    return partial, heads * parts * rows * depth, rows * depth, depth
