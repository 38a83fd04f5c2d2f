"""Plans and launches a functor over an output and the inputs that broadcast to it."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from hpc_ops.elementwise import copying
from hpc_ops.elementwise.map_plans import MAX_INPUTS, step_plan, strided_plans, turning_plans
from hpc_ops.elementwise.orders import dense_strides, memory_order
from hpc_ops.elementwise.tile_plans import as_matrices
from hpc_ops.elementwise.walks import MAX_DIMS, Placement, dims_along, placement
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.library import launch
from hpc_ops.runtime.planner import Planner
from hpc_ops.runtime.plans import Plan

_NO_INPUTS = (None,) * MAX_INPUTS
# With so few elements for each multiprocessor, the time is that of one thread's instructions.
_TINY_SHARE = 768


def propose(card: Card, *tensors: Placement, is_random: bool = False) -> Iterator[Plan]:
    """The first tensor is the output. A random functor must visit it in memory order."""
    shape, order = tensors[0][0], memory_order(tensors[0][1])

    def dense(tensor: Placement, size: Sequence[int]) -> Placement:
        size = (*[1] * (len(shape) - len(size)), *size)
        return size, dense_strides(size, order), tensor[2], True

    def is_walkable(tensor: Placement) -> bool:
        return len(dims_along(order, shape, tensor)) <= MAX_DIMS

    not_flat = {
        place: dense(tensor, shape)
        for place, tensor in enumerate(tensors)
        if not (tensor[3] and dims_along(order, shape, tensor) == [(math.prod(shape), 1)])
    }
    is_tiny = not not_flat and math.prod(shape) <= _TINY_SHARE * card.multiprocessors
    if not is_random:
        if is_tiny:
            yield step_plan(card, "naive", tensors, "each element can have a thread at once")
        if not not_flat:
            yield step_plan(card, "vectorized", tensors, "the tensors are dense and aligned")
        yield from turning_plans(card, order, tensors)

    copies = {}
    for place, tensor in enumerate(tensors):
        if not is_walkable(tensor):
            copies[place] = not_flat[place]
        elif _is_worth_transposing(order, shape, tensor) and is_walkable(dense(tensor, tensor[0])):
            copies[place] = dense(tensor, tensor[0])
    reason = "it takes any strides" + (", after a copy" if copies else "")
    used = [copies.get(place, tensor) for place, tensor in enumerate(tensors)]
    yield from (_with(copies, plan) for plan in strided_plans(card, order, used, reason))

    if not is_random:
        for algorithm in ("vectorized", "grid_stride", "naive")[not not_flat : 3 - is_tiny]:
            yield _with(not_flat, step_plan(card, algorithm, tensors, "it was asked for"))


def _is_worth_transposing(order: Sequence[int], shape: Sequence[int], tensor: Placement) -> bool:
    matrices = as_matrices(order, shape, tensor)
    shortest = min(matrices.rows.size, matrices.rows.source_stride)
    is_large = math.prod(shape) >= copying.LEAST_FOR_SECOND_PASS
    return matrices.is_crosswise and shortest >= 24 and is_large


def _with(stand_ins: dict[int, Placement], plan: Plan) -> Plan:
    workspace = sum(math.prod(shape) * dtype.itemsize for shape, _, dtype, _ in stand_ins.values())
    config = plan.config._replace(stand_ins=stand_ins)
    return plan._replace(config=config, workspace_bytes=workspace)


class Map:
    """One launcher of csrc/elementwise/maps.h or csrc/random/distributions.h."""

    def __init__(self, launcher: str, is_random: bool = False) -> None:
        self.launcher = launcher
        self.planner = Planner(launcher, partial(propose, is_random=is_random))

    def __call__(
        self,
        output: Tensor,
        inputs: Sequence[Tensor],
        algorithm: str | None,
        *parameters: object,
        second_output: Tensor | None = None,
    ) -> None:
        """`parameters` fill the launcher's struct after its `MapCall`.

        The output may be one of the inputs. A second one has the first one's strides.
        """
        if not output.numel():
            return
        device, target = output.get_device(), placement(output)
        if second_output is not None and not placement(second_output)[3]:
            target = placement(second_output)
        _, plan, stand_ins = self.planner(device, algorithm, target, *map(placement, inputs)).config
        outputs = written = output, second_output
        if stand_ins:
            inputs = [_filled(stand_ins.get(place), x) for place, x in enumerate(inputs, 1)]
            if 0 in stand_ins:
                written = _empty(stand_ins[0], output), _empty(stand_ins[0], second_output)
        call = (plan, *written, *inputs, *_NO_INPUTS[len(inputs) :])
        launch(self.launcher, device, call, *parameters)
        if written is not outputs:
            for result, stand_in in zip(outputs, written, strict=True):
                if result is not None and stand_in is not None:
                    result.copy_(stand_in)


def _empty(layout: Placement, original: Tensor | None) -> Any:
    return None if original is None else original.new_empty_strided(*layout[:2])


def _filled(layout: Placement | None, original: Tensor) -> Tensor:
    if layout is None:
        return original
    stand_in = _empty(layout, original)
    copying.copy(stand_in, original)
    return stand_in
