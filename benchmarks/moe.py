"""Routing tokens to experts."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import hpc_ops
from benchmarks.runner.case import DTYPES, PASSES, Args, Case


def _stock(
    logits: Tensor, k: int, score: str = "softmax", renormalize: bool = True
) -> tuple[Tensor, Tensor]:
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    weights, ids = (wide.softmax(-1) if score == "softmax" else wide.sigmoid()).topk(k)
    if renormalize:
        weights = weights / weights.sum(-1, keepdim=True)
    return weights.to(logits.dtype), ids


def route(
    tokens: int, experts: int, k: int, dtype: str = "fp32", backward: bool = False, **options: Any
) -> Case:
    def inputs() -> Args:
        # Shuffled levels, distinct in the dtype: torch leaves the order of ties open.
        levels = torch.rand(tokens, experts).argsort() * (4 / experts) - 2
        return (levels.to(DTYPES[dtype]).requires_grad_(backward),)

    details = "".join(f" {name}={value}" for name, value in options.items())
    return Case(
        f"moe_route {PASSES[backward]} {dtype} {tokens}x{experts} k{k}{details}",
        inputs,
        partial(hpc_ops.moe_route, k=k, **options),
        partial(_stock, k=k, **options),
        backward=backward,
    )


CASES = [
    route(16384, 128, 8, "bf16"),
    route(16384, 128, 8, "bf16", backward=True),
    route(16384, 256, 8, score="sigmoid"),
    route(1, 128, 8, "bf16"),
]

UNTUNED = [
    route(65536, 8, 2, "bf16"),
    route(4096, 60, 4, "fp16", backward=True, renormalize=False),
    route(8192, 384, 8, backward=True, score="sigmoid"),
    route(8192, 1024, 16),
    route(64, 1024, 512),
]
