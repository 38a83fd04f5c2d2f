"""Copies a tensor into another layout, by the kernel that suits the two."""

from collections.abc import Iterator

from torch import Tensor

from hpc_ops.elementwise import tile_plans
from hpc_ops.elementwise.map_plans import strided_plans
from hpc_ops.elementwise.orders import memory_order
from hpc_ops.elementwise.walks import MAX_DIMS, Placement, dims_along, placement
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.library import launch
from hpc_ops.runtime.planner import Planner
from hpc_ops.runtime.plans import Plan

ALGORITHMS = ("naive", "shared", "strided", "padded", "ragged", "swizzled")


def propose(card: Card, target: Placement, source: Placement) -> Iterator[Plan]:
    """The target is dense."""
    shape, order, itemsize = target[0], memory_order(target[1]), target[2].itemsize
    matrices = tile_plans.as_matrices(order, shape, source)
    passed_over = []
    for plan in tile_plans.tile_plans(card, matrices, itemsize, target[3] and source[3]):
        if matrices.is_crosswise and plan.config.is_efficient():
            yield plan
        else:
            passed_over.append(plan)
    if len(dims_along(order, shape, source)) <= MAX_DIMS:
        yield from strided_plans(card, order, (target, source), "there is no tile worth turning")
    yield from passed_over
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
        launch("transpose", device, plan.config, target, source)
