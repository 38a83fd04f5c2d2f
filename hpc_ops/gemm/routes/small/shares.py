"""Lays a block's share of the batch out in shared memory."""

from collections.abc import Iterable
from typing import NamedTuple, TypeVar

from hpc_ops.gemm.problem import Problem, Product
from hpc_ops.gemm.routes.small.staging import (
    ABSENT,
    Divisor,
    Pitches,
    Reads,
    Results,
    Source,
    Staging,
    divisor,
    result_layouts,
    stagings,
)
from hpc_ops.gemm.routes.small.tiles import TILES, WARP, Read, Tile, accesses, reads_of
from hpc_ops.runtime.layout import DTYPE_CODES, PACK_BYTES, ceil_div, round_up
from hpc_ops.runtime.library import launch

Layout = TypeVar("Layout", Staging, Results)


class Sources(NamedTuple):
    x: Source
    weight: Source
    bias: Source | None
    residual: Source | None


class Cut(NamedTuple):
    """A block takes `matrices` whole matrices, or else `rows` rows of one."""

    tile: Tile
    matrices: int
    rows: int
    threads: int
    in_place: bool = True
    through_l1: bool = False
    thrift: float = 1.0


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
    out: Pitches
    out_run: Divisor
    out_padding: int
    packed_out: bool
    in_place: bool
    through_l1: bool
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
    batch, m, n, k = problem.size
    tile, matrices, rows, threads = cut[:4]
    itemsize, out_size = problem.dtype.itemsize, problem.out_dtype.itemsize
    down, across = ceil_div(rows, tile.m), ceil_div(n, tile.n)
    tiles = matrices * down * across
    reads = reads_of(tile, sources.x, sources.weight)
    run = 2 if tile.threads == WARP else tile.n if reads[1] is Read.ACROSS_K else 1
    run = run if n % run == 0 else 1
    pattern = accesses(tile, (min(matrices, WARP), down, across), reads, itemsize, run * out_size)
    warps = ceil_div(tiles * tile.threads, WARP)
    depth = round_up(k, 16) if tile.threads == WARP else k

    used = reach = 0
    wavefronts = 0.0
    staged = []
    sums = warps * tile.m * tile.n // tile.threads
    for source, share, reached, access, lines in (
        (sources.bias, (1, 1, n), (1, across * tile.n), None, 0),
        (sources.residual, (matrices, rows, n), (down * tile.m, across * tile.n), None, 0),
        (sources.x, (matrices, rows, k), (down * tile.m, depth), pattern.x, tile.m),
        (sources.weight, (matrices, n, k), (across * tile.n, depth), pattern.weight, tile.n),
    ):
        if source is sources.x and access:
            factors_start = used
        if source is None:
            staged.append(ABSENT)
            continue
        if access is None:
            access, count = pattern.out._replace(width=out_size), sums
        else:
            count = warps * lines * depth * itemsize // (len(access.places) * access.width if tile.threads == WARP else access.width)
        best = _cheapest(stagings(source, share, threads, used), access, count, cut.thrift)
        if best is None:
            return None
        staging, size, cost = best
        staged.append(staging)
        used, wavefronts = used + size, wavefronts + cost
        last = staging.pitches.at(matrices - 1, reached[0] - 1, reached[1] - 1)
        reach = max(reach, last + 2 * PACK_BYTES)

    in_place = cut.in_place and tiles * tile.threads <= threads
    layouts = result_layouts((matrices, rows, n), out_size, factors_start if in_place else used)
    best_results = _cheapest(layouts, pattern.out, sums // run, cut.thrift)
    assert best_results
    results, size, cost = best_results
    shared_bytes = max(used, reach, results.pitches.offset + size)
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
        shared_bytes,
        *results,
        run > 1,
        in_place,
        cut.through_l1,
        max(staged[2].pass_chunks, staged[3].pass_chunks) > threads,
        DTYPE_CODES[problem.dtype],
        DTYPE_CODES[problem.out_dtype],
    )
    bias, residual, x, weight = staged
    return SmallLaunch(x, weight, bias, residual, shares, wavefronts + cost)


def _cheapest(
    layouts: Iterable[tuple[Layout, int]], access: Reads, count: int, thrift: float
) -> tuple[Layout, int, float] | None:
    """The layout that suits `count` accesses best, its bytes, and the wavefronts that it costs."""
    best, least = None, float("inf")
    unavoidable = ceil_div(len(access.places) * access.width, 128)
    for layout, size in layouts:
        conflicts = access.conflicts(layout.pitches)
        # Padding leaves room for fewer blocks, so bytes count too.
        cost = count * conflicts + thrift * size / 32
        if isinstance(layout, Staging):
            cost += layout.pass_chunks / 2
        if cost < least:
            best, least = (layout, size, count * conflicts + size / 128), cost
        if conflicts <= unavoidable:
            break
    return best
