"""Plans and launches a functor over an output and the inputs that broadcast to it."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from torch import Tensor

from hpc_ops.elementwise import copying
from hpc_ops.elementwise.map_plans import MAX_INPUTS, step_plans, strided_plans
from hpc_ops.elementwise.orders import dense_strides, memory_order
from hpc_ops.elementwise.tile_plans import as_matrices
from hpc_ops.elementwise.walks import MAX_DIMS, Placement, dims_along, placement
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.library import launch
from hpc_ops.runtime.planner import Planner
from hpc_ops.runtime.plans import Plan

# Below this many elements, a second launch costs more than reading across the grain.
_LEAST_TRANSPOSED = 1 << 20
_NO_INPUTS = (None,) * MAX_INPUTS


def propose(card: Card, *tensors: Placement, has_steps: bool = True) -> Iterator[Plan]:
    """The first tensor is the output, and the elements are visited in its order."""
    shape, order = tensors[0][0], memory_order(tensors[0][1])

    def dense(tensor: Placement, size: Sequence[int]) -> Placement:
        size = (*[1] * (len(shape) - len(size)), *size)
        return size, dense_strides(size, order), tensor[2], True

    stand_ins = {}
    for place, tensor in enumerate(tensors):
        if len(dims_along(order, shape, tensor)) > MAX_DIMS:
            stand_ins[place] = dense(tensor, shape)
        elif _is_worth_transposing(order, shape, tensor):
            copied = dense(tensor, tensor[0])
            if len(dims_along(order, shape, copied)) <= MAX_DIMS:
                stand_ins[place] = copied
    reason = "it takes any strides" + (", after a copy" if stand_ins else "")
    yield from _using(stand_ins, tensors, partial(strided_plans, card, order, reason=reason))
    if has_steps:
        stand_ins = {
            place: dense(tensor, shape)
            for place, tensor in enumerate(tensors)
            if not (tensor[3] and dims_along(order, shape, tensor) == [(math.prod(shape), 1)])
        }
        yield from _using(stand_ins, tensors, partial(step_plans, card, order))


def _is_worth_transposing(order: Sequence[int], shape: Sequence[int], tensor: Placement) -> bool:
    matrices = as_matrices(order, shape, tensor)
    return (
        matrices.is_crosswise
        and matrices.rows.size >= copying.LEAST_TILED_SIDE
        and matrices.rows.source_stride >= 8
        and math.prod(shape) >= _LEAST_TRANSPOSED
    )


def _using(
    stand_ins: dict[int, Placement],
    tensors: Sequence[Placement],
    plans_for: Callable[[Sequence[Placement]], Iterable[Plan]],
) -> Iterator[Plan]:
    workspace = sum(math.prod(shape) * dtype.itemsize for shape, _, dtype, _ in stand_ins.values())
    for plan in plans_for([stand_ins.get(place, tensor) for place, tensor in enumerate(tensors)]):
        config = plan.config._replace(stand_ins=stand_ins)
        yield plan._replace(config=config, workspace_bytes=workspace)


class Map:
    """One launcher of csrc/elementwise/maps.h or csrc/random/distributions.h."""

    def __init__(self, launcher: str, has_steps: bool = True) -> None:
        self.launcher = launcher
        self.planner = Planner(launcher, partial(propose, has_steps=has_steps))

    def __call__(
        self,
        output: Tensor,
        inputs: Sequence[Tensor],
        algorithm: str | None,
        *parameters: object,
        second_output: Tensor | None = None,
    ) -> None:
        """`parameters` fill the launcher's struct after its `MapCall`.

        The output may be one of the inputs. Where there are two, they are new and laid out alike.
        """
        if not output.numel():
            return
        device = output.get_device()
        _, plan, stand_ins = self.planner(
            device, algorithm, placement(output), *map(placement, inputs)
        ).config
        written = output
        if stand_ins:
            written, *inputs = _stood_in(stand_ins, [output, *inputs])
        call = (plan, written, second_output, *inputs, *_NO_INPUTS[len(inputs) :])
        launch(self.launcher, device, call, *parameters)
        if written is not output:
            output.copy_(written)


def _stood_in(stand_ins: dict[int, Placement], tensors: list[Tensor]) -> list[Tensor]:
    for place, (shape, strides, _, _) in stand_ins.items():
        original = tensors[place]
        tensors[place] = original.new_empty_strided(shape, strides)
        if place:
            copying.copy(tensors[place], original)
    return tensors
