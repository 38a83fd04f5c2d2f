"""Puts copies around a kernel, so that it sees only the memory formats that it asks for."""

from typing import Any, NamedTuple, Protocol

from torch import Tensor

from hpc_ops.conv.epilogue_gradient import bias_gradient, bias_gradient_time
from hpc_ops.conv.formats import ANY, NCHW, NHWC, dense_strides
from hpc_ops.conv.geometry import Shape
from hpc_ops.conv.problem import FORWARD, Call, Offer, Problem
from hpc_ops.conv.repacking import Repack, in_format
from hpc_ops.elementwise.copying import copy
from hpc_ops.runtime import allocation
from hpc_ops.runtime.plans import Plan

_COPY_LAUNCH_US, _COPIED_BYTES_PER_US = 1.85, 1_200_000
_FORMAT_NAMES = {NCHW: "nchw", NHWC: "nhwc"}


class Config(Protocol):
    def run(self, device: int, call: Call) -> None: ...


class _Copy(NamedTuple):
    # The tensor's place in the `Call`.
    place: int
    shape: Shape
    strides: Shape
    # For a weight, whose copy is short enough for host time to count.
    repack: Repack | None

    def empty(self, like: Tensor) -> Tensor:
        return allocation.empty(like.get_device(), self.shape, self.strides, like.dtype)


class Staged(NamedTuple):
    inner: Config
    before: tuple[_Copy, ...]
    after: tuple[_Copy, ...]
    sums_bias: bool
    name: str

    def run(self, device: int, call: Call) -> None:
        fields: list[Any] = [*call]
        for step in self.before:
            source = fields[step.place]
            fields[step.place] = target = step.empty(source)
            if step.repack:
                step.repack.into(device, target, source)
            else:
                copy(target, source)
        for step in self.after:
            fields[step.place] = step.empty(call.y)
        if self.sums_bias:
            assert call.bias is not None
            bias_gradient(device, call.bias, fields[_Y])
            fields[_BIAS] = None
        self.inner.run(device, Call(*fields))
        for step in self.after:
            copy(call[step.place], fields[step.place])  # type: ignore[arg-type]

    def __str__(self) -> str:
        return self.name


_Y, _BIAS = Call._fields.index("y"), Call._fields.index("bias")


def copy_time(byte_count: int) -> float:
    return _COPY_LAUNCH_US + byte_count / _COPIED_BYTES_PER_US


def offer(
    problem: Problem,
    algorithm: str,
    config: Config,
    microseconds: float,
    *,
    x: int,
    y: int,
    weight: int = ANY,
    sums_bias: bool = False,
    **plan_fields: Any,
) -> Offer:
    """Offers `config`, which takes `microseconds` on tensors in these formats.

    `x` holds for its gradient too, and so does `weight`; `y` holds for the residual and `kept`.
    In a weight gradient, `call.bias` is None unless the config `sums_bias` itself.
    """
    g, written = problem.geometry, ("y", "kept") if problem.kind == FORWARD else ()
    before: list[_Copy] = []
    after: list[_Copy] = []
    name, workspace = str(config), plan_fields.pop("workspace_bytes", 0)
    for field, formats, wanted, shape in (
        ("x", problem.x, x, g.x_shape),
        ("weight", problem.weight, weight, g.weight_shape),
        ("y", problem.y, y, g.y_shape),
        ("residual", problem.residual, y, g.y_shape),
        ("kept", problem.y if problem.keeps else None, y, g.y_shape),
        ("x_grad", problem.x_grad, x, g.x_shape),
        ("weight_grad", problem.weight_grad, weight, g.weight_shape),
    ):
        if formats is None or wanted == ANY or formats & wanted:
            continue
        itemsize = problem.dtype.itemsize
        byte_count = shape[0] * shape[1] * shape[2] * shape[3] * itemsize
        repack = None
        if field == "weight":
            repack = in_format(shape, problem.weight_strides, wanted, itemsize)
        step = _Copy(Call._fields.index(field), shape, dense_strides(shape, wanted), repack)
        (after if field in written or field.endswith("_grad") else before).append(step)
        microseconds += copy_time(byte_count)
        workspace += byte_count
        if field != "kept":  # A plan has one name, whether or not a backward pass will follow.
            name += f" {field}:{_FORMAT_NAMES[wanted]}"
    needs_sum = problem.kind != FORWARD and problem.biased and not sums_bias
    if needs_sum:
        microseconds += bias_gradient_time(g.y_elements * problem.dtype.itemsize)
    if before or after or needs_sum:
        config = Staged(config, tuple(before), tuple(after), needs_sum, name)
    reason = f"modelled at {microseconds:.1f} us"
    return Offer(microseconds, Plan(algorithm, reason, config, workspace, **plan_fields))
