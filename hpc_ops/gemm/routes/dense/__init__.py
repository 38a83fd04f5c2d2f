"""The general Hopper kernel for 16-bit products."""

from collections.abc import Iterator
from functools import lru_cache
from operator import itemgetter
from typing import NamedTuple

import torch

from hpc_ops.gemm.operands import (
    ABSENT,
    ALIGNED_ELEMENTS,
    CACHE_LINE_BYTES,
    Operand,
    describe,
    repack_time,
    repacked,
)
from hpc_ops.gemm.problem import Offer, Placement, Problem, Product, Size
from hpc_ops.gemm.routes.dense.costs import (
    Traits,
    kernel_time,
    load_penalty,
    part_steps,
    rough_times,
)
from hpc_ops.gemm.routes.dense.tilings import BLOCK, Tiling, grids, split, unsplit
from hpc_ops.runtime.activations import ACTIVATIONS
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import DTYPE_CODES, aligned_copy, ceil_div, round_up
from hpc_ops.runtime.library import launch
from hpc_ops.runtime.plans import Plan

# The grids that are modelled in full, unsplit and split, and the tilings that are then offered.
_SHORTLISTS = 10, 6
_OFFERED = 10
# An operand off the cache lines may repay its copy if the output's other side is this long.
_REALIGNED_SIDE = 4096
# The tiles of a smaller output need not overlap, since L2 holds their ends.
_OVERLAPPED_ELEMENTS = 2**22


class DenseLaunch(NamedTuple):
    size: Size
    x: Operand
    weight: Operand
    residual: Operand | None
    tiling: Tiling
    overlap: int
    repacks: bool
    # Whether an operand is copied only for speed.
    realigns: bool = False

    def __str__(self) -> str:
        return f"{self.tiling}{'/overlap' * bool(self.overlap)}{'/realign' * self.realigns}"

    def run(self, device: int, product: Product) -> None:
        out, kept, x, weight, bias, residual, alpha, beta, activation = product
        size, x_operand, weight_operand, residual_operand, tiling, overlap, repacks, _ = self
        if repacks:
            x, weight, residual = repacked(
                device, (x, x_operand), (weight, weight_operand), (residual, residual_operand)
            )
        epilogue = (
            out,
            kept,
            None if bias is None else aligned_copy(bias),
            (residual, residual_operand.layout) if residual_operand else ABSENT,
            alpha,
            beta,
            ACTIVATIONS[activation].code,
        )
        partials = (
            x.new_empty(tiling.partial_sums, dtype=torch.float32) if tiling.split_patches else None
        )
        factors = (x, x_operand.layout), (weight, weight_operand.layout)
        code = DTYPE_CODES[x.dtype]
        launch("gemm_sm90", device, *factors, epilogue, partials, code, size, tiling, overlap)


def offers(card: Card, problem: Problem) -> Iterator[Offer]:
    if not card.is_hopper or problem.out_dtype == torch.float32:
        return
    batch, m, n, k = problem.size
    x, weight = describe(*problem.x, (batch, m, k)), describe(*problem.weight, (batch, n, k))
    yield from _offers_for(card, problem, x, weight, realigns=False)
    realigned = (
        _realigned(x, problem.x, (batch, m, k), n),
        _realigned(weight, problem.weight, (batch, n, k), m),
    )
    if realigned != (x, weight):
        yield from _offers_for(card, problem, *realigned, realigns=True)


def _realigned(
    operand: Operand, placement: Placement, size: tuple[int, int, int], other_side: int
) -> Operand:
    if other_side < _REALIGNED_SIDE or 2 * operand.layout.stride % CACHE_LINE_BYTES == 0:
        return operand
    return describe(*placement[:2], False, size)


def _offers_for(
    card: Card, problem: Problem, x: Operand, weight: Operand, realigns: bool
) -> Iterator[Offer]:
    batch, m, n, k = size = problem.size
    residual = problem.residual and describe(*problem.residual, (batch, m, n), transposable=False)
    copied = sum(operand.copied_elements for operand in (x, weight, residual) if operand)
    copying = repack_time(x, weight, residual)
    may_overlap = n % ALIGNED_ELEMENTS and batch * m * n > _OVERLAPPED_ELEMENTS
    for overlap in (0, ALIGNED_ELEMENTS) if may_overlap else (0,):
        # Overlapping tiles start off the cache lines of a column-major weight.
        lines = weight.layout
        if overlap and not lines.row_major:
            lines = lines._replace(stride=ALIGNED_ELEMENTS)
        traits = Traits(
            load_penalty(x.layout, m),
            load_penalty(lines, n),
            x.layout.row_major,
            lines.row_major,
            problem.activated,
            residual is not None,
            overlap,
        )
        # Nearby sizes share the work.
        rounded = Size(batch, round_up(m, BLOCK), n, round_up(k, 16))
        for microseconds, tiling in _ranked(card, rounded, traits):
            microseconds += copying
            reason = f"modelled at {microseconds:.1f} us" + (", with a repacking" if copied else "")
            config = DenseLaunch(size, x, weight, residual, tiling, overlap, copied > 0, realigns)
            workspace = 2 * copied + 4 * tiling.partial_sums
            yield Offer(microseconds, Plan("wgmma", reason, config, workspace, tiling.shared_bytes))


@lru_cache(1024)
def _ranked(card: Card, size: Size, traits: Traits) -> list[tuple[float, Tiling]]:
    """The fastest tilings, with their likely microseconds."""
    steps = ceil_div(size.k, BLOCK)
    guesses = [
        (*rough_times(grid, steps, traits), grid) for grid in grids(card, size, traits.overlap)
    ]
    whole = sorted(guesses)[: _SHORTLISTS[0]]
    tilings = [(unsplit(grid, size), grid.patches) for *_, grid in whole]
    for _, guess, grid in sorted(guesses, key=itemgetter(1))[: _SHORTLISTS[1]]:
        if guess < 1.15 * whole[0][0] and (tiling := split(grid, size, *part_steps(grid))):
            tilings.append((tiling, grid.patches))
    times = [(kernel_time(size, tiling, patches, traits), tiling) for tiling, patches in tilings]
    return sorted(times)[:_OFFERED]
