"""Batches of small matrices, at the speed of memory."""

from collections.abc import Iterator

from hpc_ops.gemm.problem import Offer, Placement, Problem
from hpc_ops.gemm.routes.small.cuts import Cut, cuts, likely_time, lost_overlap, memory_time
from hpc_ops.gemm.routes.small.shares import lay_out
from hpc_ops.gemm.routes.small.staging import WAVEFRONT_BYTES, Source, Sources, Triple
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import merged_stride
from hpc_ops.runtime.plans import Plan

# A block holds a whole weight.
_MOST_WEIGHT_BYTES, _MOST_COLUMNS = 64 * 1024, 512
# A thread sums in one chain, whose error in fp32 would grow past twice cuBLAS's.
_MOST_DEPTH_BYTES = 512
_OFFERS = 2


def offers(card: Card, problem: Problem) -> Iterator[Offer]:
    _, _, n, k = problem.size
    if (
        problem.activated
        or n > _MOST_COLUMNS
        or n * k * problem.dtype.itemsize > _MOST_WEIGHT_BYTES
        or k * problem.out_dtype.itemsize > _MOST_DEPTH_BYTES
        or (sources := _sources(problem)) is None
    ):
        return
    memory = memory_time(problem, sources)

    def rough_time(cut: Cut) -> float:
        wavefronts = 3 * cut.share_bytes / WAVEFRONT_BYTES
        return likely_time(card, problem, memory, cut, cut.share_bytes, wavefronts)

    fitting = {cut for cut in cuts(card, problem, sources) if cut.share_bytes <= card.shared_bytes}
    for cut in sorted(sorted(fitting), key=rough_time)[:_OFFERS]:
        config = lay_out(problem, sources, cut)
        if config and (shared_bytes := config.shares.shared_bytes) <= card.shared_bytes:
            time = likely_time(card, problem, memory, cut, shared_bytes, config.wavefronts)
            time *= lost_overlap(cut.tile, shared_bytes)
            yield Offer(time, Plan("small", f"modelled at {time:.1f} us", config, 0, shared_bytes))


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
