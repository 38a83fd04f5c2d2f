"""Copies a tensor into another layout, by the kernel that suits the two."""

from collections.abc import Iterator
from itertools import chain

from torch import Tensor

from hpc_ops.elementwise import tile_plans
from hpc_ops.elementwise.map_plans import strided_plans
from hpc_ops.elementwise.orders import memory_order
from hpc_ops.elementwise.walks import MAX_DIMS, Placement, dims_along, placement
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.library import launch
from hpc_ops.runtime.planner import Planner
from hpc_ops.runtime.plans import Plan

ALGORITHMS = ("naive", "shared", "strided", "padded", "swizzled")
# Along a shorter side than this, most of a tile would be empty.
LEAST_TILED_SIDE = 24


def propose(card: Card, target: Placement, source: Placement) -> Iterator[Plan]:
    """The target is dense."""
    shape, order = target[0], memory_order(target[1])
    matrices = tile_plans.as_matrices(order, shape, source)
    tiled = tile_plans.tile_plans(matrices, target[2].itemsize, target[3] and source[3])
    shortest = min(matrices.rows.size, matrices.columns.size)
    reason, suffix = "the innermost dimension stays innermost", ""
    if matrices.is_crosswise:
        reason = "a side is short, so the elements that a warp moves lie close together"
        if matrices.columns.size < matrices.rows.size and source[0] == shape:
            order, suffix = memory_order(source[1]), ",scatter"
    strided: Iterator[Plan] = iter(())
    if all(len(dims_along(order, shape, tensor)) <= MAX_DIMS for tensor in (target, source)):
        strided = strided_plans(card, order, (target, source), reason, suffix)
        tiles_win = matrices.is_crosswise and shortest >= LEAST_TILED_SIDE
        yield from chain(tiled, strided) if tiles_win else chain(strided, tiled)
    else:
        yield from tiled
    if len(matrices.batches) > MAX_DIMS:
        yield Plan("aten", "too many dimensions have strides of their own", vendor=True)


planner = Planner("transpose_copy", propose)


def copy(target: Tensor, source: Tensor, algorithm: str | None = None) -> None:
    """Fills the dense `target` from a `source` of its dtype, which may broadcast."""
    device = target.get_device()
    plan = planner(device, algorithm, placement(target), placement(source))
    if plan.vendor:
        target.copy_(source)
    elif plan.algorithm == "strided":
        launch("cast", device, (plan.config.plan, target, None, source, None, None))
    else:
        launch("transpose", device, plan.config.plan, target, source)
