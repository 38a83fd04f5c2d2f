"""A few queries against a cache."""

import random
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import hpc_ops
from benchmarks.runner.case import DTYPES, Args, Case
from hpc_ops.profiling.accuracy import assert_accurate, upcast


def _stock(q: Tensor, k: Tensor, v: Tensor, *_: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)


def _stock_uneven(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, *_: Tensor) -> Tensor:
    used = torch.arange(k.shape[2], device=k.device) < lengths.view(-1, 1, 1, 1)
    return F.scaled_dot_product_attention(q, k, v, used, enable_gqa=True)


def _cudnn(*inputs: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return _stock(*inputs)


def _paged(q: Tensor, _k: Tensor, _v: Tensor, lengths: Tensor, *paged: Tensor) -> Any:
    return hpc_ops.flash_decode(q, paged[0], paged[1], lengths, page_table=paged[2])


def _as_drop_in(q: Tensor, k: Tensor, v: Tensor, _: Tensor) -> Any:
    return hpc_ops.scaled_dot_product_attention(q, k, v, enable_gqa=True)


def _in_pages(k: Tensor, v: Tensor, size: int) -> Args:
    """The same caches as shuffled pages, and the table that finds them."""
    order = torch.randperm(len(k) * k.shape[2] // size)
    pages = (t.unflatten(2, (-1, size)).transpose(1, 2).flatten(0, 1)[order] for t in (k, v))
    return *pages, order.argsort().view(len(k), -1).int()


def _check_ends(results: list[Tensor], args: Args) -> None:
    """The first and the last sequence: all of them in fp64 would not fit the card."""
    ends = [tensor[[0, -1]] for tensor in args[:4]]
    assert_accurate(results[0][[0, -1]], _stock_uneven(*ends), _stock_uneven(*map(upcast, ends)))


def decode(
    lengths: Sequence[int],
    heads: tuple[int, int] = (32, 8),
    depth: int = 128,
    *,
    queries: int = 1,
    page: int | None = None,
    dtype: str = "bf16",
    drop_in: bool = False,
    target: float | None = None,
) -> Case:
    batch, capacity, is_even = len(lengths), max(lengths), len(set(lengths)) == 1

    def inputs() -> Args:
        q = torch.randn(batch, heads[0], queries, depth, dtype=DTYPES[dtype])
        k, v = (q.new_empty(batch, heads[1], capacity, depth).normal_() for _ in range(2))
        paged = _in_pages(k, v, page) if page else ()
        return q, k, v, torch.tensor(lengths, dtype=torch.int32), *paged

    details = (
        f" Q{queries}" * (queries > 1)
        + f" mean {sum(lengths) // batch}" * (not is_even)
        + f" pages of {page}" * bool(page)
        + " as sdpa" * drop_in
    )
    return Case(
        f"decode {dtype} B{batch} H{heads[0]}/{heads[1]} S{capacity} D{depth}{details}",
        inputs,
        _paged if page else _as_drop_in if drop_in else hpc_ops.flash_decode,
        _stock if is_even else _stock_uneven,
        peers={"cudnn": _cudnn} if is_even and dtype != "fp32" else {},
        target=target,
        nbytes=2 * sum(lengths) * heads[1] * depth * DTYPES[dtype].itemsize,
        check=_check_ends,
    )


def _skewed(batch: int, capacity: int) -> list[int]:
    """One full sequence, and others with a long tail."""
    draw = partial(random.Random(0).lognormvariate, 0, 1.2)
    return [capacity, *(min(int(capacity / 16 * draw()) + 1, capacity) for _ in range(batch - 1))]


CASES = [
    decode([1024], target=1.7),
    decode([32768], target=1.1),
    decode([4096] * 64, target=1),
    decode([4096] * 64, page=16),
    decode(_skewed(64, 8192)),
    decode(_skewed(64, 8192), page=16),
    decode([4096] * 4 + [200] * 60),
]

UNTUNED = [
    decode([3000], drop_in=True),
    decode([1500] * 24, (28, 4), drop_in=True, dtype="fp16"),
    decode([2048] * 12, queries=4, page=64),
    decode([6000] * 3, (16, 1), 64),
    decode([2000] * 8, (16, 8), 256),
    decode([700] * 20, (32, 32), 80),
    decode([2500] * 6, dtype="fp32"),
    decode(_skewed(300, 1024), (16, 4), 64, page=32),
]
