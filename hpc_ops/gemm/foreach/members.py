"""One product of a list, as the kernels and the planner see it."""

from functools import lru_cache
from typing import NamedTuple

from hpc_ops.gemm.operands import describe
from hpc_ops.runtime.layout import ceil_div

# The planner counts sides in blocks of this length.
BLOCK = 64

# Fills an `Order` of csrc/gemm/foreach/list.h.
Order = tuple[int, bool]


class Kind(NamedTuple):
    """Products of one kind take about the same time, and the same kernel."""

    m_blocks: int
    n_blocks: int
    k_blocks: int
    # Whether the copy engine (TMA) can read both factors.
    aligned: bool


class Member(NamedTuple):
    kind: Kind
    # Fills a `Geometry` of csrc/gemm/foreach/list.h.
    geometry: tuple[int, int, int, Order, Order]


@lru_cache(8192)
def member(
    a_shape: tuple[int, int],
    a_strides: tuple[int, int],
    n: int,
    b_strides: tuple[int, int],
    on_boundaries: bool,
) -> Member | None:
    """None if a factor is dense along neither dimension. `on_boundaries` is for 16-bit factors."""
    m, k = a_shape
    factors = ((m, k), a_strides), ((n, k), b_strides[::-1])
    blocks = ceil_div(m, BLOCK), ceil_div(n, BLOCK), ceil_div(k, BLOCK)
    if on_boundaries and k:
        a, b = (describe(shape, strides, True, (1, *shape)) for shape, strides in factors)
        if not (a.copied_elements or b.copied_elements):
            return Member(Kind(*blocks, True), (m, n, k, a.layout[::2], b.layout[::2]))
    a_order, b_order = (_order(*factor) for factor in factors)
    if a_order is None or b_order is None:
        return None
    return Member(Kind(*blocks, False), (m, n, k, a_order, b_order))


def _order(shape: tuple[int, int], strides: tuple[int, int]) -> Order | None:
    (rows, depth), (row_stride, depth_stride) = shape, strides
    if depth_stride == 1 or depth <= 1:
        return row_stride if rows > 1 and depth else 0, True
    return (depth_stride, False) if row_stride == 1 or rows == 1 else None
