"""Lays a block's share of the batch out in shared memory."""

from collections.abc import Iterable
from itertools import chain
from operator import itemgetter
from typing import NamedTuple, TypeVar

from hpc_ops.gemm.problem import Problem, Product
from hpc_ops.gemm.routes.small.cuts import Cut
from hpc_ops.gemm.routes.small.staging import (
    ABSENT,
    WAVEFRONT_BYTES,
    Divisor,
    Reads,
    Results,
    Source,
    Sources,
    Staging,
    Triple,
    divisor,
    result_layouts,
    stagings,
)
from hpc_ops.gemm.routes.small.tiles import TILES, WARP, Read, accesses, reads_per_tile
from hpc_ops.runtime.layout import DTYPE_CODES, PACK_BYTES, ceil_div, round_up
from hpc_ops.runtime.library import launch

Layout = TypeVar("Layout", Staging, Results)


class Shares(NamedTuple):
    """Fills its namesake in csrc/gemm/small/small.h."""

    batch: int
    m: int
    n: int
    k: int
    matrices: int
    rows: int
    parts: int
    tile: int
    tiles_m: Divisor
    tiles_n: Divisor
    x_read: Read
    weight_read: Read
    threads: int
    shared_bytes: int
    results: Results
    packed_out: bool
    in_place: bool
    long_passes: bool
    dtype: int
    out_dtype: int


class SmallLaunch(NamedTuple):
    x: Staging
    weight: Staging
    bias: Staging
    residual: Staging
    shares: Shares
    # The cycles for which one block keeps shared memory busy.
    wavefronts: float

    def __str__(self) -> str:
        shares = self.shares
        return f"{TILES[shares.tile]}-b{shares.matrices}-r{shares.rows}-t{shares.threads}"

    def run(self, device: int, product: Product) -> None:
        out, _, x, weight, bias, residual, alpha, beta, _ = product
        launch(
            "gemm_small",
            device,
            out,
            (x, self.x),
            (weight, self.weight),
            (None if bias is None else bias.contiguous(), self.bias),
            (residual, self.residual),
            alpha,
            beta,
            self.shares,
        )


def lay_out(problem: Problem, sources: Sources, cut: Cut) -> SmallLaunch | None:
    """None if some tensor is too scattered to be copied in runs."""
    _, m, n, k = problem.size
    tile, reads, matrices, rows, threads, tiles, _ = cut
    itemsize, out_size = problem.dtype.itemsize, problem.out_dtype.itemsize
    down, across = ceil_div(rows, tile.m), ceil_div(n, tile.n)
    run = 2 if tile.threads == WARP else tile.n if reads[1] is Read.ACROSS_K else 1
    run = run if n % run == 0 else 1
    first = accesses(tile, (min(matrices, WARP), down, across), reads, itemsize, run * out_size)
    warps = ceil_div(tiles * tile.threads, WARP)
    sums = warps * tile.m * tile.n // tile.threads
    # Whole tiles are read, past the edges too.
    height, width = down * tile.m, across * tile.n
    depth = round_up(k, 16) if tile.threads == WARP else k

    memory, addend = _Memory(threads), first.out._replace(width=out_size)
    bias = memory.stage(sources.bias, (1, 1, n), (1, width), addend, sums)
    residual = memory.stage(sources.residual, (matrices, rows, n), (height, width), addend, sums)
    factors_start = memory.used
    count = warps * reads_per_tile(tile, tile.m, depth, first.x, itemsize)
    x = memory.stage(sources.x, (matrices, rows, k), (height, depth), first.x, count)
    count = warps * reads_per_tile(tile, tile.n, depth, first.weight, itemsize)
    weight = memory.stage(sources.weight, (matrices, n, k), (width, depth), first.weight, count)
    if x is None or weight is None or bias is None or residual is None:
        return None

    in_place = tiles * tile.threads <= threads
    start = factors_start if in_place else memory.used
    layouts = result_layouts((matrices, rows, n), out_size, start)
    results, size, wavefronts = _cheapest(next(layouts), layouts, first.out, sums // run)
    shares = Shares(
        *problem.size,
        matrices,
        rows,
        ceil_div(m, rows),
        tile.code,
        divisor(down),
        divisor(across),
        *reads,
        threads,
        max(memory.used, memory.reach, start + size),
        results,
        run > 1,
        in_place,
        max(x.pass_chunks, weight.pass_chunks) > threads,
        DTYPE_CODES[problem.dtype],
        DTYPE_CODES[problem.out_dtype],
    )
    return SmallLaunch(x, weight, bias, residual, shares, memory.wavefronts + wavefronts)


class _Memory:
    """A block's shared memory, filled from its start."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.used = self.reach = 0
        self.wavefronts = 0.0

    def stage(
        self, source: Source | None, share: Triple, read: tuple[int, int], access: Reads, count: int
    ) -> Staging | None:
        """`read` is the rows and columns of each matrix that `count` such accesses reach."""
        if source is None:
            return ABSENT
        layouts = stagings(source, share, self.threads, self.used)
        if (first := next(layouts, None)) is None:
            return None
        staging, size, wavefronts = _cheapest(first, layouts, access, count)
        self.used += size
        self.wavefronts += wavefronts
        last = staging.pitches.at(share[0] - 1, read[0] - 1, read[1] - 1)
        self.reach = max(self.reach, last + 2 * PACK_BYTES)
        return staging


def _cheapest(
    first: tuple[Layout, int], others: Iterable[tuple[Layout, int]], access: Reads, count: int
) -> tuple[Layout, int, float]:
    """The layout that suits `count` accesses best, its bytes, and the wavefronts that it costs."""
    unavoidable = ceil_div(len(access.places) * access.width, WAVEFRONT_BYTES)
    rated = []
    for layout, size in chain([first], others):
        conflicts = access.conflicts(layout.pitches)
        # Padding leaves room for fewer blocks, and a long pass costs arithmetic.
        others_cost = size / 32 + (layout.pass_chunks / 2 if isinstance(layout, Staging) else 0)
        rated.append((count * conflicts + others_cost, layout, size, count * conflicts))
        if conflicts <= unavoidable:
            break
    _, layout, size, wavefronts = min(rated, key=itemgetter(0))
    return layout, size, wavefronts + size / WAVEFRONT_BYTES
