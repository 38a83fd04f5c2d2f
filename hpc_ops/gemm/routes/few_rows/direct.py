"""`vector`: the portable kernels, which read factors of any layout straight into registers."""

from collections.abc import Iterator
from heapq import nsmallest
from typing import NamedTuple

import torch

from hpc_ops.gemm.problem import Offer, Problem, Product, Size
from hpc_ops.gemm.routes.few_rows.costs import dots_time, fp32_vector_time, vector_time
from hpc_ops.gemm.routes.few_rows.cuts import Cut, sides
from hpc_ops.gemm.routes.few_rows.views import Strides, View
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import ceil_div, next_power_of_two
from hpc_ops.runtime.library import launch
from hpc_ops.runtime.plans import Plan

_WARP = 32
_MOST_TOKENS = 128
_OFFERS = 4
# Dot products reread their factors, which only a small product, or a single token, can afford.
_MOST_REREAD = 2**23
_MOST_THREADS = 2**30
# A longer chain of additions in fp32 would round more than cuBLAS does.
_MOST_FP32_TRIPS = 48


class Team(NamedTuple):
    """Fills a `Team` of csrc/gemm/vector/vector.h."""

    warps: int
    depth_warps: int
    depth_lanes: int


class VectorLaunch(NamedTuple):
    view: View
    cut: Cut
    team: Team
    k_major: bool

    def __str__(self) -> str:
        return f"{self.cut}/warps{self.team.warps}x{self.team.depth_lanes}"

    def run(self, device: int, product: Product) -> None:
        view, cut, team, k_major = self
        x, weight = (product.x, view.x), (product.weight, view.weight)
        large, thin = (x, weight) if cut.swapped else (weight, x)
        output, partials = view.output(product), cut.partials(view.size, product.x)
        code = view.dtype_code
        launch("gemm_vector", device, large, thin, output, partials, code, cut, team, k_major)


class DotsLaunch(NamedTuple):
    view: View
    lanes: int
    threads: int

    def __str__(self) -> str:
        return f"dots{self.lanes}/{self.threads}"

    def run(self, device: int, product: Product) -> None:
        view, lanes, threads = self
        x, weight = (product.x, view.x), (product.weight, view.weight)
        launch(
            "gemm_dots", device, x, weight, view.output(product), view.dtype_code, lanes, threads
        )


def offers(card: Card, problem: Problem, view: View) -> Iterator[Offer]:
    size, is_fp32 = problem.size, problem.dtype == torch.float32
    for microseconds, dots in _dots(card, view, problem.dtype.itemsize):
        yield Offer(microseconds, Plan("vector", f"modelled at {microseconds:.1f} us", dots))
    for microseconds, cut, team, k_major in nsmallest(_OFFERS, set(_tiled(card, view, is_fp32))):
        tile, inbox = cut.staging_bytes()
        config = VectorLaunch(view, cut, team, k_major)
        reason, workspace = f"modelled at {microseconds:.1f} us", 4 * cut.partial_sums(size)
        plan = Plan("vector", reason, config, workspace, team.depth_warps * tile + inbox)
        yield Offer(microseconds, plan)


def _dots(card: Card, view: View, itemsize: int) -> Iterator[tuple[float, DotsLaunch]]:
    batch, m, n, k = size = view.size
    outputs = batch * m * n
    if min(m, n) > 1 and outputs * k > _MOST_REREAD:
        return
    for lanes in {min(next_power_of_two(ceil_div(k, loads)), 1024) for loads in (2, 8, 32)}:
        if outputs * lanes < _MOST_THREADS and k <= 8 * _MOST_FP32_TRIPS * lanes:
            share = next_power_of_two(ceil_div(outputs * lanes, card.multiprocessors))
            threads = max(min(share, 256), 64, lanes)
            lines = _lines_touched(view, lanes, itemsize)
            time = dots_time(size, lanes, threads, lines, itemsize, card.multiprocessors)
            yield time, DotsLaunch(view, lanes, threads)


def _lines_touched(view: View, lanes: int, itemsize: int) -> float:
    """Roughly how many cache lines a warp's load from each factor touches, together."""
    depths = min(lanes, _WARP)
    columns = min(_WARP // depths, view.size.n)
    total = 0.0
    for strides, rows in ((view.x, _WARP // depths // columns), (view.weight, columns)):
        along, across = (min(step * itemsize / 128, 1) for step in (strides.column, strides.row))
        total += (1 + (depths - 1) * along) * (1 + (rows - 1) * across)
    return total


def _tiled(card: Card, view: View, is_fp32: bool) -> Iterator[tuple[float, Cut, Team, bool]]:
    size, cores = view.size, card.multiprocessors
    swapped, rows, tokens = sides(size)
    large, thin = (view.x, view.weight) if swapped else (view.weight, view.x)
    if tokens > _MOST_TOKENS:
        return
    if not is_fp32:
        k_major = large.column == 1
        if k_major or large.row == 1:
            warp_rows, depth = (16, 64) if k_major else (64, 16)
            for cut, warps, depth_warps, blocks, trips in _cuts(
                card, size, 8 if tokens <= 8 else 16, warp_rows, depth, size.k
            ):
                time = vector_time(size, cut, blocks, warps, trips, large, thin, cores)
                yield time, cut, Team(warps, depth_warps, 4), k_major
    # The fp32 kernel's offsets along K are 32-bit.
    elif (size.k + 128) * max(large.column, thin.column) < 2**31:
        k_major, choices = _depth_lanes(large, rows, size.k)
        tile_tokens = 1 if tokens == 1 else 4 if tokens <= 4 else 8
        for lanes in choices:
            lines = _WARP // lanes if k_major else lanes
            for cut, warps, depth_warps, blocks, trips in _cuts(
                card, size, tile_tokens, 4 * _WARP // lanes, 4 * lanes, _MOST_FP32_TRIPS
            ):
                time = fp32_vector_time(size, cut, blocks, warps, trips, lanes, lines, cores)
                yield time, cut, Team(warps, depth_warps, lanes), k_major


def _depth_lanes(large: Strides, rows: int, k: int) -> tuple[bool, set[int]]:
    """Whether a warp's lanes lie along K first, and how many of them to give it."""
    if large.column <= large.row or rows == 1:
        most = min(next_power_of_two(ceil_div(k, 4)), _WARP)
        return True, {most, min(most, 8)}
    least = _WARP // min(next_power_of_two(ceil_div(rows, 4)), _WARP)
    return False, {least, max(least, 4)}


def _cuts(
    card: Card, size: Size, tile_tokens: int, warp_rows: int, depth: int, most_trips: int
) -> Iterator[tuple[Cut, int, int, int, int]]:
    """Each cut with a block's warps, those of them along K, the blocks, and a warp's steps."""
    swapped, rows, tokens = sides(size)
    steps, row_warps = ceil_div(size.k, depth), next_power_of_two(ceil_div(rows, warp_rows))
    for depth_warps in {min(next_power_of_two(steps), most) for most in (1, 4, 8, 16)}:
        warps = max(depth_warps, min(depth_warps * row_warps, 4))
        tile_rows = warp_rows * warps // depth_warps
        tiles = size.batch * ceil_div(rows, tile_rows) * ceil_div(tokens, tile_tokens)
        # A multiprocessor has registers for 16 warps.
        crowd, turns = 16 // warps, ceil_div(steps, depth_warps)
        splits = {(1, 1)}
        if turns > 1 and depth_warps > 1:
            fitting = (
                blocks
                for blocks in card.cluster_sizes
                if blocks <= min(2 * turns - 1, steps) and tiles <= crowd * card.clusters(blocks)
            )
            cluster = max(fitting, default=1)
            parts = min(crowd * card.multiprocessors // tiles, turns)
            splits |= {(cluster, 1), (max(cluster // 2, 1), 1), (1, max(parts, 1))}
        for cluster, wanted_parts in splits:
            parts = max(wanted_parts, ceil_div(turns, cluster * most_trips))
            cut = Cut(swapped, tile_rows, tile_tokens, cluster, parts)
            if cut.is_possible(size) and tiles * cluster * parts < _MOST_THREADS:
                trips = ceil_div(turns, cluster * parts)
                yield cut, warps, depth_warps, tiles * cluster * parts, trips
