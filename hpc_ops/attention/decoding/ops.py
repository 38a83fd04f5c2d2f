"""The op that only reads a cache, and the one that also appends to it."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from hpc_ops.attention.decoding import execution, reference
from hpc_ops.attention.decoding.step import Step, check_step
from hpc_ops.attention.ops import empty_heads
from hpc_ops.runtime.errors import bad_argument
from hpc_ops.runtime.prepared import PreparedOp


def _define(name: str, caches: str, appends: bool) -> PreparedOp:
    def outputs(*args: Any) -> tuple[Tensor, Tensor]:
        step = Step(*args)
        check_step(step)
        if step.k is not None and not appends:
            raise bad_argument(name, "k", "be None, as this op only reads", "a tensor")
        lse = step.q.new_empty(*step.q.shape[:3], dtype=torch.float32)
        return empty_heads(step.q, step.v_cache.shape[3]), lse

    return PreparedOp(
        f"{name}(Tensor q, {caches}, Tensor lengths, Tensor? k, Tensor? v, Tensor? page_table, "
        "Tensor? sinks, float? scale, float? softcap, int left, int right, str? algorithm) "
        "-> (Tensor, Tensor)",
        outputs=outputs,
        prepare=execution.prepare,
        reference=lambda *args: reference.decode(Step(*args)),
    )


decode = _define("decode", "Tensor k_cache, Tensor v_cache", appends=False)
append_and_decode = _define(
    "append_and_decode", "Tensor(a!) k_cache, Tensor(b!) v_cache", appends=True
)


@register_flop_formula([torch.ops.hpc_ops.decode, torch.ops.hpc_ops.append_and_decode])
def _flops(*shapes: Any, **_: Any) -> int:
    """The lengths are on the device, so this counts a full cache."""
    q, k_cache, v_cache, _lengths, _k, _v, page_table = shapes[:7]
    capacity = k_cache[2] * (1 if page_table is None else page_table[1])
    return int(2 * q[0] * q[1] * q[2] * capacity * (q[3] + v_cache[3]))
