"""Rotary position embedding."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import hpc_ops
from benchmarks.runner.case import DTYPES, PASSES, Args, Case


def _stock(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
    cos, sin, rotated = cos.unsqueeze(-3), sin.unsqueeze(-3), cos.shape[-1]

    def turn(heads: Tensor) -> Tensor:
        x = heads[..., :rotated]
        if interleaved:
            other = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
        else:
            other = torch.cat([-x[..., rotated // 2 :], x[..., : rotated // 2]], -1)
        x = x * cos + other * sin
        return x if rotated == heads.shape[-1] else torch.cat([x, heads[..., rotated:]], -1)

    return turn(q), turn(k)


def rope(
    batch: int,
    length: int,
    heads: tuple[int, int],
    depth: int,
    dtype: str = "bf16",
    rotated: int | None = None,
    interleaved: bool = False,
    **options: Any,
) -> Case:
    backward = options.get("backward", False)

    def inputs() -> Args:
        projected = (torch.randn(batch, length, n, depth, dtype=DTYPES[dtype]) for n in heads)
        angles = torch.randn(length, rotated or depth)
        tables = (table.to(DTYPES[dtype]) for table in (angles.cos(), angles.sin()))
        return *(x.transpose(1, 2).requires_grad_(backward) for x in projected), *tables

    details = (
        f"R{rotated}" if rotated else "",
        "interleaved" * interleaved,
        options.get("interface"),
    )
    sizes = f"B{batch} S{length} H{sum(heads)} D{depth}"
    return Case(
        " ".join(filter(None, ("rope", PASSES[backward], dtype, sizes, *details))),
        inputs,
        partial(hpc_ops.rope, interleaved=interleaved),
        partial(_stock, interleaved=interleaved),
        **options,
    )


CASES = [
    rope(4, 4096, (32, 8), 128, target=1),
    rope(4, 4096, (32, 8), 128, backward=True),
    rope(16, 1, (32, 8), 128),
]

UNTUNED = [
    rope(8, 2048, (32, 32), 80, "fp16", rotated=20),
    rope(2, 8192, (64, 8), 128, interleaved=True),
    rope(32, 197, (12, 12), 64, "fp32", backward=True),
    rope(1, 1, (28, 4), 128, clock="wall", interface="graph"),
]
