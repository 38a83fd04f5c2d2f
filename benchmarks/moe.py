"""Routing tokens to experts, and the experts' MLPs."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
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


def _times_experts(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    if rows.dtype != torch.float64:
        return F.grouped_mm(rows, weight.mT, offs=ends)
    # The oracle, in a dtype that grouped_mm lacks.
    groups = rows.tensor_split(ends[:-1].tolist())
    return torch.cat([F.linear(*pair) for pair in zip(groups, weight, strict=True)])


def stock_mlp(x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    """Short keys make the sort cheap, and the sum gathers, so that forward needs no atomics."""
    keys, slots = ids.flatten().short().sort(stable=True)
    experts = torch.arange(len(gate_up), dtype=keys.dtype, device=x.device)
    ends = torch.searchsorted(keys, experts, right=True, out_int32=True)
    gates, ups = _times_experts(x[slots // ids.shape[1]], gate_up, ends).chunk(2, -1)
    results = _times_experts(F.silu(gates) * ups, down, ends)
    rows = torch.empty_like(slots).scatter_(0, slots, torch.arange(len(slots), device=x.device))
    return (results[rows.view_as(ids)] * weights[..., None]).sum(1).to(x.dtype)


def mlp(tokens: int, experts: int, k: int, hidden: int, inner: int, **options: Any) -> Case:
    backward = options.get("backward", False)

    def inputs() -> Args:
        weights, ids = torch.randn(tokens, experts).topk(k)
        x = torch.randn(tokens, hidden, dtype=torch.bfloat16)
        gate_up = x.new_empty(experts, 2 * inner, hidden).normal_(std=hidden**-0.5)
        down = x.new_empty(experts, hidden, inner).normal_(std=inner**-0.5)
        return *(t.requires_grad_(backward) for t in (x, gate_up, down, weights.softmax(-1))), ids

    busy_experts = experts * (1 - (1 - k / experts) ** tokens)
    return Case(
        f"moe_mlp {PASSES[backward]} bf16 {tokens} tokens E{experts} k{k} H{hidden} I{inner}",
        inputs,
        hpc_ops.moe_mlp,
        stock_mlp,
        flops=(18 if backward else 6) * tokens * k * hidden * inner,
        nbytes=(3 if backward else 1) * 2 * hidden * (3 * inner * busy_experts + 2 * tokens),
        **options,
    )


CASES = [
    mlp(16, 128, 8, 2048, 768, target=1.3),
    mlp(16384, 128, 8, 2048, 768, target=1.3),
    mlp(16384, 128, 8, 2048, 768, backward=True),
    route(16384, 128, 8, "bf16"),
    route(16384, 128, 8, "bf16", backward=True),
    route(16384, 256, 8, score="sigmoid"),
    route(1, 128, 8, "bf16"),
]

UNTUNED = [
    mlp(1, 128, 8, 2048, 768),
    mlp(512, 64, 6, 2048, 1408),
    mlp(4096, 8, 2, 4096, 14336),
    mlp(4096, 256, 10, 2048, 512, backward=True),
    route(65536, 8, 2, "bf16"),
    route(4096, 60, 4, "fp16", backward=True, renormalize=False),
    route(8192, 384, 8, backward=True, score="sigmoid"),
    route(8192, 1024, 16),
    route(64, 1024, 512),
]
