"""Chooses between the Hopper kernel's tilings and cuBLAS."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from hpc_ops.gemm.costs import Size, cublas_time, kernel_time
from hpc_ops.gemm.operands import ALIGNED_ELEMENTS, Operand, describe
from hpc_ops.gemm.tilings import BLOCK, Tiling, tilings
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import ceil_div
from hpc_ops.runtime.planner import Planner
from hpc_ops.runtime.plans import Plan

ALGORITHMS = ("cublas", "wgmma")
# The kernel's coordinates and tile counts are 32-bit.
_SIZE_LIMIT = 2**31 - 1024

# A tensor's shape, its strides, and whether it starts on a 16-byte boundary.
Placement = tuple[tuple[int, ...], tuple[int, ...], bool]


class HopperLaunch(NamedTuple):
    size: Size
    x: Operand
    weight: Operand
    residual: Operand | None
    tiling: Tiling

    def __str__(self) -> str:
        return str(self.tiling)


def propose(
    card: Card, x: Placement, weight: Placement, residual: Placement | None, activated: bool = False
) -> Iterator[Plan]:
    *batches, n, k = weight[0]
    batch = math.prod(batches)
    size = Size(batch, math.prod(x[0][:-1]) // batch, n, k)
    blocks = [ceil_div(side, BLOCK) for side in size[1:]]
    if not card.is_hopper:
        yield _cublas("the kernel needs a Hopper card")
        return
    if max(*size, batch * blocks[0] * blocks[1]) > _SIZE_LIMIT:
        yield _cublas("a size is past the kernel's limit of 2^31")
        return
    operands = (
        describe(*x, (batch, size.m, k)),
        describe(*weight, (batch, n, k)),
        describe(*residual, (batch, size.m, n), transposable=False) if residual else None,
    )
    copied = sum(operand.copied_elements for operand in operands if operand)
    ranked = _ranked_tilings(card, batch, *blocks)
    advantage = _cublas_advantage(size, copied, ranked[0][0], bool(residual) + activated)
    if advantage:
        yield _cublas(advantage)
    for microseconds, tiling in ranked:
        reason = f"modelled at {microseconds:.1f} us" + (", after a repacking" if copied else "")
        workspace = 2 * copied + 4 * tiling.partial_sums
        launch = HopperLaunch(size, *operands, tiling)
        yield Plan("wgmma", reason, launch, workspace, tiling.shared_bytes)
    if not advantage:
        yield _cublas("it was asked for")


@lru_cache(1024)
def _ranked_tilings(
    card: Card, batch: int, m_blocks: int, n_blocks: int, k_blocks: int
) -> list[tuple[float, Tiling]]:
    """Tilings with their likely microseconds, fastest first. Nearby sizes share the work."""
    size = Size(batch, m_blocks * BLOCK, n_blocks * BLOCK, k_blocks * BLOCK)
    return sorted(
        (kernel_time(size, tiling, patches), tiling)
        for tiling, patches in tilings(card, *size[:3], k_blocks)
    )


def _cublas_advantage(size: Size, copied: int, our_time: float, fused_steps: int) -> str | None:
    """Why cuBLAS measures faster here, if it does."""
    if copied or size.n % ALIGNED_ELEMENTS:
        # cuBLAS falls to an eighth of its speed here, which only a small product survives.
        if copied and math.prod(size) < 2**30:
            return "repacking an operand would cost more than this small product"
    elif our_time > cublas_time(size, fused_steps):
        return "our tiles fill the card badly at this shape"
    return None


def _cublas(reason: str) -> Plan:
    return Plan("cublas", reason, vendor=True)


planner = Planner("linear", propose)
