"""Grouped products, as the experts of a layer compute them."""

from itertools import accumulate
from random import Random
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

import hpc_ops
from benchmarks.runner.case import DTYPES, PASSES, Args, Case

Spread = Literal["even", "random", "skewed"]


def _sizes(spread: Spread, experts: int, tokens: int, multiple: int) -> list[int]:
    """Skewed experts are as popular as Zipf's law says."""
    if spread == "even":
        return [tokens] * experts
    draw, sizes = Random(0), [0] * experts
    popularity = [1 / rank if spread == "skewed" else 1 for rank in range(1, experts + 1)]
    draw.shuffle(popularity)
    for expert in draw.choices(range(experts), popularity, k=experts * tokens // multiple):
        sizes[expert] += multiple
    return sizes


def _ours(x: Tensor, weights: Tensor, offs: Tensor) -> Tensor:
    return hpc_ops.grouped_mm(x, weights.mT, offs=offs)


def _stock(x: Tensor, weights: Tensor, offs: Tensor) -> Tensor:
    if x.dtype == torch.float64:  # The oracle, which torch's function refuses.
        groups = x.tensor_split(offs[:-1].tolist())
        return torch.cat([*map(F.linear, groups, weights)])
    return F.grouped_mm(x, weights.mT, offs=offs)


def layer(
    experts: int,
    tokens: int,
    n: int,
    k: int,
    spread: Spread = "even",
    dtype: str = "bf16",
    backward: bool = False,
    **options: Any,
) -> Case:
    def inputs() -> Args:
        # torch's weight gradient takes only groups that are multiples of 8.
        sizes = _sizes(spread, experts, tokens, 8 if backward else 1)
        shapes = (sum(sizes), k), (experts, n, k)
        factors = (torch.randn(s, dtype=DTYPES[dtype], requires_grad=backward) for s in shapes)
        return *factors, torch.tensor([*accumulate(sizes)], dtype=torch.int32)

    details = "".join(f" {options[name]}" for name in ("interface", "clock") if name in options)
    return Case(
        f"grouped_mm {PASSES[backward]} {dtype} E{experts} x{tokens} {spread} N{n} K{k}{details}",
        inputs,
        _ours,
        _stock,
        backward=backward,
        flops=(6 if backward else 2) * experts * tokens * n * k,
        **options,
    )


CASES = [
    layer(128, 4, 1536, 2048, target=1.05),
    layer(128, 256, 1536, 2048, target=1.1),
    layer(128, 256, 1536, 2048, "random"),
    layer(128, 256, 1536, 2048, "skewed"),
    layer(128, 256, 1536, 2048, "random", backward=True),
]

UNTUNED = [
    layer(8, 700, 3584, 1024, "random"),
    layer(60, 40, 1408, 2048, "skewed", backward=True),
    layer(2000, 12, 256, 256, "random", "fp16"),
    layer(16, 300, 1024, 1024, "random", "fp32", backward=True),
    layer(4, 16, 64, 64, clock="host"),
    layer(32, 8, 512, 512, "random", interface="graph"),
    layer(32, 8, 512, 512, "random", interface="compile"),
]
