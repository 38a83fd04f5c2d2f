"""A patch embedding is pointwise, once each patch has been copied into one pixel."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from hpc_ops.conv import staging
from hpc_ops.conv.formats import NCHW, NHWC, dense_strides
from hpc_ops.conv.geometry import Geometry, Shape
from hpc_ops.conv.problem import INPUT_GRADIENT, Call, Offer, Problem
from hpc_ops.conv.routes import pointwise
from hpc_ops.elementwise.copying import copy
from hpc_ops.runtime import allocation
from hpc_ops.runtime.cards import Card

# With more, a pixel is a whole pack, and an implicit GEMM needs no copy.
_MOST_CHANNELS = 7


class Patches(NamedTuple):
    # Of x as [N, P, Q, C, R, S], in x itself and in its copy.
    shape: tuple[int, ...]
    x_strides: tuple[int, ...]
    copy_strides: tuple[int, ...]
    # Of the pointwise convolution.
    geometry: Geometry
    strides: Shape
    inner: Any

    def run(self, device: int, call: Call) -> None:
        x, weight, y, bias, residual, kept, activation, x_grad, weight_grad = call
        patches = allocation.empty(device, self.geometry.x_shape, self.strides, y.dtype)
        copied = patches.as_strided(self.shape, self.copy_strides)
        if x is not None:
            copy(copied, x.as_strided(self.shape, self.x_strides))
            fused = bias, residual, kept, activation
            self.inner.run(device, Call(patches, weight, y, *fused, None, weight_grad))
        elif x_grad is not None:
            self.inner.run(device, Call(None, weight, y, x_grad=patches))
            copy(x_grad.as_strided(self.shape, self.x_strides), copied)

    def __str__(self) -> str:
        return f"patches/{self.inner}"


def _takes(problem: Problem) -> bool:
    g = problem.geometry
    covered = g.out_height * g.kernel_h, g.out_width * g.kernel_w
    if problem.kind == INPUT_GRADIENT and covered != (g.height, g.width):
        return False
    return (
        g.groups == g.dilation_h == g.dilation_w == 1
        and g.channels <= _MOST_CHANNELS
        and g.taps > 1
        and (g.stride_h, g.stride_w) == (g.kernel_h, g.kernel_w)
        and not any(g.padding)
    )


def offers(card: Card, problem: Problem) -> Iterator[Offer]:
    if not _takes(problem):
        return
    g = problem.geometry
    # A patch keeps the order that it has in x, and the weight follows.
    order = NCHW if (problem.x_grad if problem.x is None else problem.x) == NCHW else NHWC
    sizes = g.batch, g.channels * g.taps, g.out_height, g.out_width, g.filters
    flat = Geometry(*sizes, g.out_height, g.out_width, 1, 1, 1, 1, 0, 0, 1, 1, 1)
    image, channel, row, column = dense_strides(g.x_shape, order)
    x_strides = image, row * g.kernel_h, column * g.kernel_w, channel, row, column
    shape = g.batch, g.out_height, g.out_width, *g.weight_shape[1:]
    strides = dense_strides(flat.x_shape, NHWC)
    copy_strides = strides[0], *strides[2:], *dense_strides(g.weight_shape, order)[1:]
    formats = {"x": NHWC, "x_grad": NHWC, "residual": NHWC, "weight": NCHW, "weight_grad": NCHW}
    seen: dict[str, Any] = {k: v for k, v in formats.items() if getattr(problem, k) is not None}
    biased = problem.biased and problem.weight_grad is None
    inner = problem._replace(geometry=flat, y=NHWC, biased=biased, **seen)
    byte_count = flat.x_elements * problem.dtype.itemsize
    for time, plan in islice(pointwise.offers(card, inner), 1):
        yield staging.offer(
            problem,
            "narrow",
            Patches(shape, x_strides, copy_strides, flat, strides, plan.config),
            time + staging.copy_time(byte_count),
            x=order,
            y=NHWC,
            weight=order,
            workspace_bytes=plan.workspace_bytes + byte_count,
            shared_bytes=plan.shared_bytes,
        )
