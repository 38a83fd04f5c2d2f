"""What a route is told about a call, when it plans and when it runs."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

# Fills a `Heads` of csrc/attention/params.h: a tensor, and its batch, head and row strides.
Heads = tuple[Tensor, int, int, int]
# What an unbounded side of the band is to a kernel. No sequence may be as long.
FAR = 2**29


class Size(NamedTuple):
    """Fills an `AttentionSize`. No side is zero, and the depths are whole 16-byte packs."""

    # For packed sequences: their number, and the lengths of the whole tensors.
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    depth: int
    value_depth: int


class Band(NamedTuple):
    """Fills a `Band`. A side that hides nothing is FAR."""

    left: int
    right: int
    bottom_right: bool


class Problem(NamedTuple):
    size: Size
    dtype: torch.dtype
    band: Band
    # For packed sequences, the most queries and keys that the caller says they have: only a hint.
    longest: tuple[int, int] | None
    mask_dtype: torch.dtype | None
    # Whether the scores need more than the band and a positive scale.
    general: bool
    # Only for backward.
    deterministic: bool = False
    wants_mask_grad: bool = False
    # For both passes. They make the problem `general`.
    has_dropout: bool = False
    has_cap: bool = False
    # Whether dropout alone does.
    only_drops: bool = False


class Call(NamedTuple):
    """Fills an `AttentionCall`. A plan's `config.run(device, call)` computes the forward pass."""

    q: Heads
    k: Heads
    v: Heads
    out: Heads
    lse: Tensor
    peaks: Tensor | None
    size: Size
    offsets: tuple[Tensor | None, Tensor | None]
    scoring: tuple[Any, ...]
    dtype: int


class BackwardCall(NamedTuple):
    """Fills a `BackwardCall`. A plan's `config.run(device, call)` computes the backward pass."""

    forward: Call
    grad: Heads
    lse_grad: Tensor | None
    q_grad: Heads
    k_grad: Heads
    v_grad: Heads
    mask_grad: tuple[Tensor | None, int, int, int]
    deltas: Tensor | None


class Saved(NamedTuple):
    """The backward op's arguments before the forward op's."""

    grad: Tensor
    lse_grad: Tensor | None
    out: Tensor
    lse: Tensor
    peaks: Tensor | None
    wants_mask_grad: bool


class Gradients(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    sinks: Tensor | None
