"""The general Hopper kernel for 16-bit products."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import torch

from hpc_ops.gemm.operands import ABSENT, Operand, describe, repack_time, repacked
from hpc_ops.gemm.problem import Offer, Problem, Product, Size
from hpc_ops.gemm.routes.dense.costs import kernel_time
from hpc_ops.gemm.routes.dense.tilings import BLOCK, Tiling, tilings
from hpc_ops.runtime.activations import ACTIVATIONS
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import DTYPE_CODES, aligned_copy, ceil_div
from hpc_ops.runtime.library import launch
from hpc_ops.runtime.plans import Plan


class DenseLaunch(NamedTuple):
    size: Size
    x: Operand
    weight: Operand
    residual: Operand | None
    tiling: Tiling
    repacks: bool

    def __str__(self) -> str:
        return str(self.tiling)

    def run(self, device: int, product: Product) -> None:
        out, kept, x, weight, bias, residual, alpha, beta, activation = product
        size, x_operand, weight_operand, residual_operand, tiling, repacks = self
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
        launch(
            "gemm_sm90", device, *factors, epilogue, partials, DTYPE_CODES[x.dtype], size, tiling
        )


def offers(card: Card, problem: Problem) -> Iterator[Offer]:
    if not card.is_hopper or problem.out_dtype == torch.float32:
        return
    batch, m, n, k = size = problem.size
    residual = problem.residual
    operands = (
        describe(*problem.x, (batch, m, k)),
        describe(*problem.weight, (batch, n, k)),
        describe(*residual, (batch, m, n), transposable=False) if residual else None,
    )
    copied = sum(operand.copied_elements for operand in operands if operand)
    copying = repack_time(*operands)
    for microseconds, tiling in _ranked(card, batch, *(ceil_div(side, BLOCK) for side in size[1:])):
        microseconds += copying
        reason = f"modelled at {microseconds:.1f} us" + (", after a repacking" if copied else "")
        workspace = 2 * copied + 4 * tiling.partial_sums
        config = DenseLaunch(size, *operands, tiling, bool(copied))
        yield Offer(microseconds, Plan("wgmma", reason, config, workspace, tiling.shared_bytes))


@lru_cache(1024)
def _ranked(
    card: Card, batch: int, m_blocks: int, n_blocks: int, k_blocks: int
) -> list[tuple[float, Tiling]]:
    """Tilings with their likely microseconds, fastest first. Nearby sizes share the work."""
    size = Size(batch, m_blocks * BLOCK, n_blocks * BLOCK, k_blocks * BLOCK)
    return sorted(
        (kernel_time(size, tiling, patches), tiling)
        for tiling, patches in tilings(card, *size[:3], k_blocks)
    )
