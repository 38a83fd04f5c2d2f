"""Copies a tensor into another layout, by the kernel that suits the two."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from torch import Tensor

from hpc_ops.elementwise import tile_plans
from hpc_ops.elementwise.map_plans import strided_plans
from hpc_ops.elementwise.orders import dense_strides, memory_order
from hpc_ops.elementwise.walks import MAX_DIMS, Placement, dims_along, placement
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.library import launch
from hpc_ops.runtime.planner import Planner
from hpc_ops.runtime.plans import Plan

ALGORITHMS = ("naive", "strided", "shared", "padded", "swizzled")
# Below this many elements, a second launch costs more than reading across the grain.
LEAST_FOR_SECOND_PASS = 1 << 19


class Halfway(NamedTuple):
    strides: tuple[int, ...]

    def __str__(self) -> str:
        return "via " + "".join(map(str, memory_order(self.strides)))


def propose(card: Card, target: Placement, source: Placement) -> Iterator[Plan]:
    """The target is dense."""
    shape, order = target[0], memory_order(target[1])
    matrices = tile_plans.as_matrices(order, shape, source)
    passed_over = []
    for plan, is_good in _tiled(card, target, source):
        if is_good:
            yield plan
        else:
            passed_over.append(plan)
    if matrices.is_crosswise and source[0] == shape and math.prod(shape) >= LEAST_FOR_SECOND_PASS:
        yield from islice(_two_passes(card, target, source), 1)
    if len(dims_along(order, shape, source)) <= MAX_DIMS:
        yield from strided_plans(card, order, (target, source), "there is no tile worth turning")
    yield from passed_over
    if len(matrices.batches) > MAX_DIMS:
        yield Plan("aten", "too many dimensions have strides of their own", vendor=True)


def _tiled(card: Card, target: Placement, source: Placement) -> Iterator[tuple[Plan, bool]]:
    matrices = tile_plans.as_matrices(memory_order(target[1]), target[0], source)
    for plan in tile_plans.tile_plans(card, matrices, target[2].itemsize, target[3] and source[3]):
        is_good = plan.config.is_light(card) or plan.config.is_efficient()
        yield plan, matrices.is_crosswise and is_good


def _two_passes(card: Card, target: Placement, source: Placement) -> Iterator[Plan]:
    """Through a layout in which either tensor's innermost dimension has become the outermost."""
    shape, _, dtype, _ = target
    for _, strides, _, _ in (target, source):
        *outer, inner = sorted(memory_order(strides), key=lambda dim: shape[dim] > 1)
        middle = shape, dense_strides(shape, [inner, *outer]), dtype, True
        legs = (middle, source), (target, middle)
        if all(any(is_good for _, is_good in _tiled(card, *leg)) for leg in legs):
            reason = "a short dimension must first be moved out of the way"
            yield Plan("swizzled", reason, Halfway(middle[1]), math.prod(shape) * dtype.itemsize)


planner = Planner("transpose_copy", propose)


def copy(target: Tensor, source: Tensor, algorithm: str | None = None) -> None:
    """Fills the dense `target` from a `source` of its dtype, which may broadcast."""
    device = target.get_device()
    plan = planner(device, algorithm, placement(target), placement(source))
    if plan.vendor:
        target.copy_(source)
    elif isinstance(plan.config, Halfway):
        middle = target.new_empty_strided(target.shape, plan.config.strides)
        copy(middle, source)
        copy(target, middle)
    elif plan.algorithm == "strided":
        launch("cast", device, (plan.config.plan, target, None, source, None, None))
    else:
        launch("transpose", device, plan.config, target, source)
