"""The mma.sync kernel: every product on any card, and on Hopper the small and unaligned ones."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from hpc_ops.gemm.operands import Layout, Operand, describe, repack_time, repacked
from hpc_ops.gemm.problem import Offer, Placement, Problem, Product
from hpc_ops.gemm.routes.few_rows.views import Strides, View, strides_of
from hpc_ops.gemm.routes.pipelined.costs import Factor, Workload, kernel_time
from hpc_ops.gemm.routes.pipelined.splits import Split, splits
from hpc_ops.gemm.routes.pipelined.tiles import FLOAT_TILES, HALF_TILES, Tile
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import DTYPE_CODES
from hpc_ops.runtime.library import launch
from hpc_ops.runtime.plans import Plan

_MOST_OFFERS = 8
# Below this many products, a copy into aligned lines cannot repay its launch.
_REPACKED_PRODUCTS = 2**28
_NOWHERE = Strides(0, 0, 0)


class PipelinedLaunch(NamedTuple):
    view: View
    x: Operand
    weight: Operand
    # Only if the residual must be copied.
    residual: Operand | None
    copied_bytes: int
    tf32: bool
    tile: Tile
    split: Split
    partial_sums: int

    def __str__(self) -> str:
        _, cluster, parts, _ = self.split
        return (
            "{}x{}x{}".format(*self.tile)
            + ("" if self.tile.any_alignment else "/aligned")
            + (f"/cluster{cluster}" if cluster > 1 else "")
            + (f"/split{parts}" if parts > 1 else "")
            + ("/repacked" if self.copied_bytes else "")
        )

    def run(self, device: int, product: Product) -> None:
        view, x_operand, weight_operand, residual_operand, copied, tf32, _, split, sums = self
        x, weight = product.x, product.weight
        if copied:
            x, weight, residual = repacked(
                device,
                (x, x_operand),
                (weight, weight_operand),
                (product.residual, residual_operand),
            )
            product = product._replace(residual=residual)
        launch(
            "gemm_pipelined",
            device,
            (x, x_operand.layout),
            (weight, weight_operand.layout),
            view.output(product),
            x.new_empty(sums, dtype=torch.float32) if sums else None,
            view.dtype_code,
            tf32,
            split,
        )


def offers(card: Card, problem: Problem) -> Iterator[Offer]:
    batch, m, n, k = size = problem.size
    itemsize, out_itemsize = problem.dtype.itemsize, problem.out_dtype.itemsize
    sides = (problem.x, (batch, m, k)), (problem.weight, (batch, n, k))
    aligned = [Factor(describe(*place, side, itemsize=itemsize), False) for place, side in sides]
    # The factors as they lie, where the kernel can read them so; and perhaps after copies.
    readings = [[_in_place(*side, copy) or copy for side, copy in zip(sides, aligned, strict=True)]]
    if readings[0] != aligned and batch * m * n * k >= _REPACKED_PRODUCTS:
        readings.append(aligned)
    residual, residual_strides = _residual(problem)
    tiles = HALF_TILES if itemsize == 2 else FLOAT_TILES

    timed = []
    for x, weight in readings:
        work = Workload.of(problem, x, weight)
        copying = repack_time(x.operand, weight.operand, residual)
        for index, tile in enumerate(tiles):
            if not tile.any_alignment and (x.is_shifted or weight.is_shifted):
                continue
            for split in splits(card, size, index, tile):
                shared = tile.shared_bytes(itemsize, split.depth, split.cluster)
                if shared <= card.shared_bytes:
                    time = copying + kernel_time(card, work, tile, split, shared)
                    timed.append((time, split, shared, x.operand, weight.operand))

    code, is_fp32_out = DTYPE_CODES[problem.dtype], out_itemsize == 4
    # The factors' strides go to the kernel as layouts, and not through the view.
    view = View(size, _NOWHERE, _NOWHERE, residual_strides, code, is_fp32_out)
    timed.sort(key=lambda entry: entry[0])
    for time, split, shared, x_operand, weight_operand in timed[:_MOST_OFFERS]:
        copied = itemsize * (x_operand.copied_elements + weight_operand.copied_elements)
        copied += out_itemsize * residual.copied_elements if residual else 0
        sums = split.partial_sums(size)
        config = PipelinedLaunch(
            view,
            x_operand,
            weight_operand,
            residual,
            copied,
            problem.tf32,
            tiles[split.tile],
            split,
            sums,
        )
        reason = f"modelled at {time:.1f} us"
        yield Offer(time, Plan("pipelined", reason, config, copied + 4 * sums, shared))


def _in_place(placement: Placement, size: tuple[int, int, int], aligned: Factor) -> Factor | None:
    """The factor as it lies, if that differs from `aligned` and it is dense along one side."""
    strides = strides_of(placement, size[0])
    if strides is None or not aligned.operand.copied_elements:
        return None
    if strides.column == 1:
        return Factor(Operand(Layout(strides.row, strides.batch, True)), True)
    if strides.row == 1:
        return Factor(Operand(Layout(strides.column, strides.batch, False)), True)
    return None


def _residual(problem: Problem) -> tuple[Operand | None, Strides]:
    """The copy to make, if no single stride walks the rows, and the strides to read by."""
    if problem.residual is None:
        return None, _NOWHERE
    if strides := strides_of(problem.residual, problem.size.batch):
        return None, strides
    itemsize = problem.out_dtype.itemsize
    copy = describe(*problem.residual, problem.size[:3], itemsize=itemsize, transposable=False)
    return copy, Strides(copy.layout.batch_stride, copy.layout.stride, 1)
