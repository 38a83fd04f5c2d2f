"""Ranks the launches of a grouped product. The host knows only the groups' mean size."""

from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

import torch

from hpc_ops.gemm.grouped.forms import NAME, Cut, cut_of
from hpc_ops.gemm.operands import Layout, Operand, describe, repack_time
from hpc_ops.gemm.problem import Offer, Placement
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.errors import bad_argument
from hpc_ops.runtime.layout import DTYPE_CODES, ceil_div, round_up
from hpc_ops.runtime.planner import Planner
from hpc_ops.runtime.plans import Plan

ALGORITHMS = ("pipelined", "wgmma")

# The kernels' coordinates, and their counts of tiles, are 32-bit.
_SIZE_LIMIT = 2**31 - 2**16
# A tile's sides, and the blocks in a cluster.
_ROWS_TILES = (128, 256, 2), (128, 256, 1), (128, 64, 1), (64, 64, 1)
_DEPTH_TILES = (128, 256, 2), (128, 256, 1), (128, 128, 1)
_STEP = 64
_MAX_STAGES = 12
_CACHE_BYTES = 50e6
# Among so many, each block of the portable kernel finds its own tile.
_FEW_GROUPS = 256
_LISTED_TILE_INTEGERS = 5
_BYTES_A_MICROSECOND = 3.0e6


class Problem(NamedTuple):
    """a [m, k] times the transpose of b [n, k], or of one such b for each group."""

    cut: Cut
    groups: int
    m: int
    n: int
    k: int
    a: Placement
    b: Placement
    dtype: torch.dtype
    out_dtype: torch.dtype
    tf32: bool

    @property
    def total(self) -> int:
        return self.k if self.cut is Cut.DEPTH else self.m

    @property
    def b_matrices(self) -> int:
        return 1 if self.cut is Cut.DEPTH else self.groups

    def aligned_operands(self) -> tuple[Operand, Operand]:
        return (
            describe(*self.a, (1, self.m, self.k), itemsize=self.dtype.itemsize),
            describe(*self.b, (self.b_matrices, self.n, self.k), itemsize=self.dtype.itemsize),
        )

    def most_tiles(self, rows: int, columns: int) -> int:
        """For tiles of so many of a's rows and of b's, whatever the offsets are."""
        across = ceil_div(self.n, columns)
        if self.cut is Cut.DEPTH:
            return self.groups * ceil_div(self.m, rows) * across
        return min(self.m, ceil_div(self.m + 8 * self.groups, rows) + self.groups + 1) * across

    @property
    def mean_size(self) -> float:
        """Of the groups that are likely to have work."""
        busy = self.groups if self.cut is Cut.DEPTH else min(self.groups, self.m)
        return self.total / busy

    def likely_slices(self, rows: int) -> float:
        """Of a group of rows. Groups of twice the mean size are common."""
        mean = self.mean_size
        return 1 if 2 * mean <= rows else max(mean / rows + 0.5, 1.2)

    def likely_tiles(self, rows: int, columns: int) -> int:
        if self.cut is Cut.DEPTH:
            return self.most_tiles(rows, columns)
        return round(self.m / self.mean_size * self.likely_slices(rows)) * ceil_div(self.n, columns)

    @property
    def likely_depth(self) -> float:
        """Of a tile, in whole steps."""
        return self.mean_size + _STEP / 2 if self.cut is Cut.DEPTH else round_up(self.k, _STEP)

    @property
    def likely_bytes(self) -> int:
        m, n, k = self.m, self.n, self.k
        if self.cut is Cut.DEPTH:
            read, written = (m + n) * k, self.groups * m * n
        else:
            read, written = (m + min(m, self.groups) * n) * k, m * n
        return read * self.dtype.itemsize + written * self.out_dtype.itemsize


class Tiling(NamedTuple):
    """Fills a `GroupedTiling` of csrc/gemm/grouped/grouped.h, which says what each field means."""

    tile_m: int
    tile_n: int
    cluster: int
    stages: int
    clusters: int
    chunk_rows: int
    reads_once: bool = False


class Launch(NamedTuple):
    launcher: str
    # Whether the kernel's `a` is the transpose of `mat_b`, and its `b` is `mat_a`.
    swapped: bool
    a: Operand
    b: Operand
    total: int
    # The fields of a `GroupedProduct` from `m` to `is_tf32`.
    constants: tuple[int, ...]
    tiling: Tiling
    # The integers in a list of the tiles, if one is made first.
    list_size: int

    def __str__(self) -> str:
        return f"{self.tiling.tile_m}x{self.tiling.tile_n}/cluster{self.tiling.cluster}"


def propose(
    card: Card,
    mat_a: Placement,
    mat_b: Placement,
    groups: int,
    dtype: torch.dtype,
    out_dtype: torch.dtype,
    tf32: bool,
) -> list[Plan]:
    cut = cut_of(len(mat_a[0]), len(mat_b[0]))
    a, b = (_transposed(mat_b), mat_a) if cut is Cut.COLUMNS else (mat_a, _transposed(mat_b))
    (m, k), n = a[0], b[0][-2]
    problem = Problem(cut, groups, m, n, k, a, b, dtype, out_dtype, tf32)
    if max(groups, m, n, k, problem.most_tiles(64, 64)) > _SIZE_LIMIT:
        expected = "give sides, groups and 64 x 64 tiles that each number less than 2^31"
        raise bad_argument(NAME, "mat_b", expected, f"shape {list(mat_b[0])}")
    offers = [*_hopper_offers(card, problem), *_portable_offers(card, problem)]
    return [offer.plan for offer in sorted(offers, key=attrgetter("microseconds"))]


def _transposed(placement: Placement) -> Placement:
    shape, strides, aligned = placement
    return (*shape[:-2], shape[-1], shape[-2]), (*strides[:-2], strides[-1], strides[-2]), aligned


def _offer(
    algorithm: str,
    problem: Problem,
    operands: tuple[Operand, Operand],
    tiling: Tiling,
    time: float,
    shared_bytes: int = 0,
) -> Offer:
    cut, _, m, n, k, _, _, dtype, out_dtype, tf32 = problem
    constants = m, n, k, int(cut), DTYPE_CODES[dtype], DTYPE_CODES[out_dtype], tf32
    launcher = "grouped_mm_sm90" if algorithm == "wgmma" else "grouped_mm_pipelined"
    lists = algorithm == "pipelined" and problem.groups > _FEW_GROUPS
    list_size = _LISTED_TILE_INTEGERS * tiling.clusters * lists
    config = Launch(
        launcher, cut is Cut.COLUMNS, *operands, problem.total, constants, tiling, list_size
    )
    copied = sum(operand.copied_elements for operand in operands) * dtype.itemsize
    time += repack_time(*operands)
    reason = f"modelled at {time:.1f} us" + (", after a repacking" if copied else "")
    return Offer(time, Plan(algorithm, reason, config, copied + 4 * list_size, shared_bytes))


def _overlapped(arithmetic: float, memory: float) -> float:
    return 2 + max(arithmetic, memory) + 0.1 * min(arithmetic, memory)


def _hopper_offers(card: Card, problem: Problem) -> Iterator[Offer]:
    if not card.is_hopper or problem.dtype == torch.float32:
        return
    operands = problem.aligned_operands()
    cuts_depth, mean = problem.cut is Cut.DEPTH, problem.mean_size
    chunk_rows = 64 if mean > 64 or not operands[0].layout.row_major else 16
    reads_once = mean <= 64 and problem.likely_bytes > _CACHE_BYTES
    for tile_m, tile_n, cluster in _DEPTH_TILES if cuts_depth else _ROWS_TILES:
        # As the jobs in csrc/gemm/grouped/sm90/ lay their shared memory out.
        scratch = tile_m // 16 * (1024 + cuts_depth * (128 + 2 * tile_n))
        fixed, stage = round_up(scratch + 512, 1024), 2 * _STEP * (tile_m + tile_n)
        stages = min((card.shared_bytes - fixed) // stage, _MAX_STAGES)
        patch = (cluster * tile_m, tile_n) if cuts_depth else (tile_n, cluster * tile_m)
        clusters = min(card.clusters(cluster), problem.most_tiles(*patch))
        tiling = Tiling(tile_m, tile_n, cluster, stages, clusters, chunk_rows, reads_once)

        width = tile_n if cuts_depth else min(tile_n, mean / problem.likely_slices(tile_n) + 16)
        step = (0.13 + 0.0023 * width) * (1 if tile_m == 128 else 0.6) * 0.97 ** (cluster - 1)
        tile = problem.likely_depth / _STEP * step + 0.3 + 0.002 * tile_n
        waves = ceil_div(problem.likely_tiles(*patch), clusters)
        # Four stages hold too few loads on their way to reach full speed.
        memory = problem.likely_bytes / _BYTES_A_MICROSECOND * (1.04 if stages <= 4 else 1)
        if tile_n == _STEP and problem.likely_slices(tile_n) > 1:
            # Narrow slices of a group drift apart, and its matrix may leave L2 between them.
            memory += problem.groups * problem.n * problem.k / _BYTES_A_MICROSECOND
        time = _overlapped(waves * tile, memory)
        yield _offer("wgmma", problem, operands, tiling, time, fixed + stages * stage)


def _portable_offers(card: Card, problem: Problem) -> Iterator[Offer]:
    aligned = problem.aligned_operands()
    lying = _as_it_lies(problem.a) or aligned[0], _as_it_lies(problem.b) or aligned[1]
    is_split = problem.dtype == torch.float32 and not problem.tf32
    # FLOPs a microsecond on one multiprocessor.
    rates = (0.36e6, 0.41e6) if is_split else (0.6e6, 1.1e6) if problem.tf32 else (1.5e6, 3.5e6)
    tiles = [(64, rates[0], lying)]
    # The large tile's lines must start on 16-byte boundaries, so no group may cut one.
    a_k_major, b_k_major = (operand.layout.row_major for operand in aligned)
    is_whole = not (a_k_major or b_k_major) if problem.cut is Cut.DEPTH else a_k_major
    dense_sides = (problem.k if a_k_major else problem.m) | (problem.k if b_k_major else problem.n)
    if is_whole and dense_sides % 8 == 0:
        tiles.append((128, rates[1], aligned))
    for side, rate, operands in tiles:
        waves = ceil_div(problem.likely_tiles(side, side), card.multiprocessors)
        tile = side * side * (2 * problem.likely_depth / rate + 1.5e-4)
        time = 1 + _overlapped(waves * tile, 1.2 * problem.likely_bytes / _BYTES_A_MICROSECOND)
        tiling = Tiling(side, side, 1, 0, problem.most_tiles(side, side), 0)
        yield _offer("pipelined", problem, operands, tiling, time)


def _as_it_lies(placement: Placement) -> Operand | None:
    """The factor without a copy, if it is dense along one side."""
    (*_, rows, depth), (*batch_stride, row_stride, depth_stride), _ = placement
    if depth_stride == 1 or depth == 1:
        return Operand(Layout(row_stride, sum(batch_stride), True))
    if row_stride == 1 or rows == 1:
        return Operand(Layout(depth_stride, sum(batch_stride), False))
    return None


planner = Planner(NAME, propose)
