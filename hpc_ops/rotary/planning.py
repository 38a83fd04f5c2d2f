"""How the rope kernel's threads cover the heads."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import DTYPE_CODES, PACK_BYTES
from hpc_ops.runtime.planner import Planner
from hpc_ops.runtime.plans import Plan

# In the order of `RopeAccess` in csrc/rotary/rope.h.
ALGORITHMS = ("elements", "pairs", "packs")
_REASONS = (
    "it takes any strides",
    "heads are aligned 16-byte packs, and partners come in twos",
    "heads, partners and tables are aligned 16-byte packs",
)
# Below this many threads for each multiprocessor, latency counts for more than shared tables.
_FEW_THREADS = 192

Strides = tuple[int, ...]


class Heads(NamedTuple):
    heads: int
    input: Strides
    second: Strides


class Layout(NamedTuple):
    """`RopeLayout` of csrc/rotary/rope.h."""

    dtype: int
    fp32_tables: bool
    batch: int
    length: int
    depth: int
    rotated: int
    interleaved: bool
    q: Heads
    k: Heads
    cos: Strides
    sin: Strides


class Walk(NamedTuple):
    """`RopeWalk` of csrc/rotary/rope.h."""

    access: int
    heads_per_thread: int
    threads: int
    heads_inside: bool

    def __str__(self) -> str:
        return f"heads{self.heads_per_thread}_threads{self.threads}"


def layout_of(
    q: Tensor,
    k: Tensor,
    q_second: Tensor,
    k_second: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
) -> Layout:
    def used(tensor: Tensor) -> Strides:
        """A dimension of size 1 may have any stride, and a table's broadcasts."""
        return tuple(s if n > 1 else 0 for n, s in zip(tensor.shape, tensor.stride(), strict=True))

    batch, _, length, depth = q.shape
    return Layout(
        DTYPE_CODES[q.dtype],
        cos.dtype == torch.float32,
        *(batch, length, depth, cos.shape[-1], interleaved),
        Heads(q.shape[1], used(q), used(q_second)),
        Heads(k.shape[1], used(k), used(k_second)),
        (0, *used(cos))[-3:],
        (0, *used(sin))[-3:],
    )


def _has_runs(run: int, itemsize: int, address: int, *tensors: Strides) -> bool:
    """Whether each run of channels can be read in aligned accesses of up to 16 bytes."""
    alignment = min(run * itemsize, PACK_BYTES)
    return address % alignment == 0 and all(
        channel == 1 and not any(stride * itemsize % alignment for stride in outer)
        for *outer, channel in tensors
    )


def _accesses(layout: Layout, itemsize: int, address: int, table_address: int) -> Iterator[int]:
    pack = PACK_BYTES // itemsize
    heads = [part for own in (layout.q, layout.k) if own.heads for part in own[1:]]
    if layout.depth % pack == 0 and _has_runs(pack, itemsize, address, *heads):
        span = layout.rotated if layout.interleaved else layout.rotated // 2
        tables = 4 if layout.fp32_tables else itemsize, table_address, layout.cos, layout.sin
        for name, run in (("packs", pack), ("pairs", 2)):
            if span % run == 0 and _has_runs(run, *tables):
                yield ALGORITHMS.index(name)
    yield ALGORITHMS.index("elements")


def _propose(card: Card, layout: Layout, address: int, table_address: int) -> Iterator[Plan]:
    """The addresses are the low bits of those of the heads, and of the tables."""
    itemsize = 4 if layout.dtype == DTYPE_CODES[torch.float32] else 2
    larger = layout.q if layout.q.heads >= layout.k.heads else layout.k
    heads_inside = larger.input[1] < larger.input[2] or layout.length == 1
    elements = layout.batch * layout.length * (layout.q.heads + layout.k.heads) * layout.depth
    for access in _accesses(layout, itemsize, address, table_address):
        run, most_heads = (
            (1, 4) if ALGORITHMS[access] == "elements" else (PACK_BYTES // itemsize, 2)
        )
        is_small = elements < run * _FEW_THREADS * card.multiprocessors
        for heads in (1, most_heads) if is_small else (most_heads, 1):
            for threads in (128, 256):
                walk = Walk(access, heads, threads, heads_inside)
                yield Plan(ALGORITHMS[access], _REASONS[access], walk)


planner = Planner("rope", _propose)
