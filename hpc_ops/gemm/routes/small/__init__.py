"""Batches of small matrices, at the speed of memory."""

from collections.abc import Iterator

from hpc_ops.gemm.problem import Offer, Placement, Problem
from hpc_ops.gemm.routes.small.shares import Sources
from hpc_ops.gemm.routes.small.staging import Source, Triple
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import merged_stride


def offers(card: Card, problem: Problem) -> Iterator[Offer]:
    yield from ()


def _sources(problem: Problem) -> Sources | None:
    batch, m, n, k = problem.size
    itemsize, out_size = problem.dtype.itemsize, problem.out_dtype.itemsize
    x = _source(problem.x, (batch, m, k), itemsize)
    weight = _source(problem.weight, (batch, n, k), itemsize)
    residual = problem.residual and _source(problem.residual, (batch, m, n), out_size)
    if x is None or weight is None or (problem.residual and residual is None):
        return None
    bias = Source((1, 1, n), (0, 0, out_size), out_size, False) if problem.biased else None
    return Sources(x, weight, bias, residual)


def _source(placement: Placement, size: Triple, itemsize: int) -> Source | None:
    """None if the leading dimensions, which make the rows, have no one stride."""
    shape, strides, aligned = placement
    first = int(size[0] > 1)
    row = merged_stride(shape[first:-1], strides[first:-1], 0)
    if row is None:
        return None
    column = strides[-1] if size[2] > 1 else 0
    in_bytes = first * strides[0] * itemsize, row * itemsize, column * itemsize
    return Source(size, in_bytes, itemsize, aligned)
