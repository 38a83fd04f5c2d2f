"""A pass in the terms of csrc/conv/depthwise/depthwise.h, and its launch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpc_ops.conv import staging
from hpc_ops.conv.formats import ANY, NCHW, dense_strides
from hpc_ops.conv.geometry import Shape
from hpc_ops.conv.problem import FORWARD, GRADIENTS, WEIGHT_GRADIENT, Call, Offer, Problem
from hpc_ops.conv.repacking import Repack
from hpc_ops.elementwise.copying import copy
from hpc_ops.runtime import library
from hpc_ops.runtime.activations import ACTIVATIONS
from hpc_ops.runtime.allocation import scratch
from hpc_ops.runtime.layout import DTYPE_CODES, PACK_BYTES, round_up

FILTER, CORRELATE, BOTH = "filter", "correlate", "both"
_NO_GRADIENTS = None, 0, None, None


class Window(NamedTuple):
    source: int
    target: int
    taps: int
    stride: int
    padding: int
    dilation: int

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def transposed(self) -> "Window":
        source, target, taps, stride, padding, dilation = self
        return Window(target, source, taps, stride, self.span - 1 - padding, dilation)

    @property
    def reads_all(self) -> bool:
        """At stride 1, whether the taps reach every place of the source."""
        return self.padding >= 0 and self.source < self.target + self.span - self.padding


class Task(NamedTuple):
    work: str
    format: int
    itemsize: int
    has_residual: bool
    # Whether the incoming gradient may have any strides and alignment.
    loose_gradient: bool
    # The rest fills a `Pass`.
    dtype: int
    transposed: bool
    images: int
    filters: int
    multiplier: int
    rows: Window
    columns: Window

    @property
    def taps(self) -> int:
        return self.rows.taps * self.columns.taps

    @property
    def source_elements(self) -> int:
        return self.images * self.filters * self.rows.source * self.columns.source

    @property
    def target_elements(self) -> int:
        return self.images * self.filters * self.rows.target * self.columns.target

    @property
    def moved_bytes(self) -> int:
        targets = 1 + (self.work == BOTH or self.has_residual)
        return (self.source_elements + targets * self.target_elements) * self.itemsize

    @property
    def is_line(self) -> bool:
        return self.rows.source == self.rows.target == self.rows.taps == 1 and not self.rows.padding

    def stacked(self) -> "Task":
        """In one dimension, the same task with the batch for the rows of a single image."""
        if not self.is_line:
            return self
        return self._replace(images=1, rows=Window(self.images, self.images, 1, 1, 0, 1))


class Kernel(NamedTuple):
    microseconds: float
    launcher: str
    name: str
    tiling: tuple[int, ...]
    # How many sums of each tap it leaves to be added up.
    parts: int
    shared_bytes: int = 0
    is_stacked: bool = False
    # Whether it can read a tensor that is not dense. None stands for never.
    reads: Callable[[Tensor], bool] | None = None
    # Puts the weight in the kernel's own order.
    gather: Repack | None = None


def run_bytes(task: Task, elements: int) -> int:
    """The room for elements that keep their offset within a pack."""
    return round_up(elements * task.itemsize, PACK_BYTES) + PACK_BYTES


def task_of(problem: Problem, format: int) -> Task:
    g, kind = problem.geometry, problem.kind
    rows = Window(g.height, g.out_height, g.kernel_h, g.stride_h, g.pad_h, g.dilation_h)
    columns = Window(g.width, g.out_width, g.kernel_w, g.stride_w, g.pad_w, g.dilation_w)
    transposed = problem.x_grad is not None
    if transposed:
        rows, columns = rows.transposed(), columns.transposed()
    work = BOTH if kind == GRADIENTS else CORRELATE if kind == WEIGHT_GRADIENT else FILTER
    has_residual = problem.residual is not None
    traits = work, format, problem.dtype.itemsize, has_residual, not problem.y
    sizes = g.batch, g.filters, g.group_filters
    return Task(*traits, DTYPE_CODES[problem.dtype], transposed, *sizes, rows, columns)


class _View(NamedTuple):
    """Turns x, y or one like them into an `Image`."""

    dense: Shape
    strides: Shape
    is_stacked: bool
    reads: Callable[[Tensor], bool] | None

    def loose(self, tensor: Tensor) -> tuple[Tensor, tuple[int, ...]]:
        assert self.reads is not None
        if self.reads(tensor):
            return tensor, _as_seen(tensor.stride(), self.is_stacked)
        dense = tensor.new_empty_strided(tensor.shape, self.dense)
        copy(dense, tensor)
        return dense, self.strides


def _as_seen(strides: Any, is_stacked: bool) -> Shape:
    return (0, strides[1], strides[0], strides[3]) if is_stacked else strides


class Launch(NamedTuple):
    kind: str
    launcher: str
    name: str
    fields: tuple[Any, ...]
    tiling: tuple[int, ...]
    x: _View
    y: _View
    parts: int
    partials: int
    gather: Repack | None

    def run(self, device: int, call: Call) -> None:
        x, weight, y, bias, residual, kept, activation, x_grad, weight_grad = call
        kind, launcher, _, fields, tiling, x_view, y_view, parts, partials, gather = self
        if gather is not None and weight is not None:
            weight = gather(device, weight)
        x_strides, y_strides = x_view.strides, y_view.strides
        xs = x_view.loose(x) if x_view.reads and x is not None else (x, x_strides)
        ys = y_view.loose(y) if y_view.reads else (y, y_strides)
        gradients: tuple[Any, ...] = _NO_GRADIENTS
        if kind == FORWARD:
            rest = xs, ys, (residual, y_strides), (weight, bias, kept, ACTIVATIONS[activation].code)
            return library.launch(launcher, device, (fields, *rest, gradients), tiling)
        if weight_grad is not None:
            gradients = scratch(device, partials, torch.float32), parts, weight_grad, bias
        source, partner = (xs, ys) if x_grad is None else (ys, xs)
        task = fields, source, (x_grad, x_strides), partner, (weight, None, None, 0), gradients
        library.launch(launcher, device, task, tiling)

    def __str__(self) -> str:
        return self.name


def offer(problem: Problem, task: Task, kernel: Kernel) -> Offer:
    g, format = problem.geometry, task.format
    # A tensor in neither format, such as a slice, is looked at when the plan runs.
    writable = problem.x_grad is None or problem.x_grad & format != 0
    loose_x = kernel.reads is not None and problem.x == 0 and writable
    loose_y = kernel.reads is not None and problem.y == 0 and problem.kind != FORWARD
    views = []
    for shape, loose in ((g.x_shape, loose_x), (g.y_shape, loose_y)):
        dense = dense_strides(shape, format)
        seen = _as_seen(dense, kernel.is_stacked)
        views.append(_View(dense, seen, kernel.is_stacked, kernel.reads if loose else None))
    fields = (task.stacked() if kernel.is_stacked else task)[Task._fields.index("dtype") :]
    partials = 0 if task.work == FILTER else kernel.parts * task.filters * (task.taps + 1)
    name = f"{kernel.name} {'nchw' if format == NCHW else 'nhwc'}"
    x, y = views
    return staging.offer(
        problem,
        "depthwise",
        Launch(
            problem.kind,
            kernel.launcher,
            name,
            fields,
            kernel.tiling,
            x,
            y,
            kernel.parts,
            partials,
            kernel.gather,
        ),
        kernel.microseconds,
        x=ANY if loose_x else format,
        y=ANY if loose_y else format,
        weight=NCHW,
        sums_bias=True,
        workspace_bytes=4 * partials,
        shared_bytes=kernel.shared_bytes,
    )
