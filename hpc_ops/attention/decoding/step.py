"""The arguments of one step of decoding, and their checks."""

from typing import NamedTuple

import torch
from torch import Tensor

from hpc_ops.attention.inputs import Inputs, check_heads
from hpc_ops.runtime.errors import bad_argument, check_dtype, check_shape

OP = "flash_decode"


class Step(NamedTuple):
    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    lengths: Tensor
    k: Tensor | None
    v: Tensor | None
    page_table: Tensor | None
    sinks: Tensor | None
    scale: float | None
    softcap: float | None
    left: int
    right: int
    algorithm: str | None

    @property
    def capacity(self) -> int:
        """The most keys that one sequence can have in the cache."""
        return self.k_cache.shape[2] * (1 if self.page_table is None else self.page_table.shape[1])

    @property
    def appended(self) -> int:
        return 0 if self.k is None else self.k.shape[2]

    def as_inputs(self, keys: Tensor, values: Tensor) -> Inputs:
        scoring = self.scale, self.softcap, self.left, self.right, True
        return Inputs(self.q, keys, values, None, self.sinks, None, None, 0, 0, *scoring)


def check_step(step: Step) -> None:
    q, k_cache, v_cache, lengths, k, v, page_table, sinks = step[:8]
    check_heads(OP, ("q", "k_cache", "v_cache"), q, k_cache, v_cache, page_table is not None)
    batch = q.shape[0]
    if not isinstance(lengths, Tensor):
        raise bad_argument(OP, "lengths", "be a tensor", type(lengths).__name__, TypeError)
    check_dtype(OP, "lengths", lengths, torch.int32, torch.int64)
    check_shape(OP, "lengths", lengths, (batch,))
    if page_table is not None:
        check_dtype(OP, "page_table", page_table, torch.int32)
        if page_table.dim() != 2 or page_table.shape[0] != batch:
            expected = f"have shape [{batch}, most pages]"
            raise bad_argument(OP, "page_table", expected, list(page_table.shape))
    if sinks is not None:
        check_dtype(OP, "sinks", sinks, q.dtype, torch.float32)
        check_shape(OP, "sinks", sinks, (q.shape[1],))
    if k is not None and v is not None:
        _check_appended(step, k, v)
    elif k is not None or v is not None:
        missing, given = ("k", "v") if k is None else ("v", "k")
        raise bad_argument(OP, missing, f"be given with `{given}`", None, ValueError)


def _check_appended(step: Step, k: Tensor, v: Tensor) -> None:
    count = k.shape[2] if k.dim() == 4 else step.q.shape[2]
    for name, new, cache in (("k", k, step.k_cache), ("v", v, step.v_cache)):
        check_dtype(OP, name, new, cache.dtype)
        check_shape(OP, name, new, (step.q.shape[0], cache.shape[1], count, cache.shape[3]))
        strides = cache.stride()
        if 0 in strides and any(
            n > 1 and s == 0 for n, s in zip(cache.shape, strides, strict=True)
        ):
            expected = "have a place in memory for each element, since it is written"
            raise bad_argument(OP, f"{name}_cache", expected, f"strides {list(strides)}")
