"""The launches of the stems' and the narrow groups' kernels."""

from typing import NamedTuple

from hpc_ops.conv.formats import NCHW, NHWC
from hpc_ops.conv.geometry import Geometry
from hpc_ops.conv.problem import FORWARD, INPUT_GRADIENT, Call
from hpc_ops.conv.repacking import PartialSum, partial_sum, weight_axes
from hpc_ops.conv.routes.narrow.tiling import Choice, Setting, Tiling
from hpc_ops.conv.staging import Config
from hpc_ops.runtime.activations import ACTIVATIONS
from hpc_ops.runtime.layout import DTYPE_CODES
from hpc_ops.runtime.library import launch

_UNFUSED = None, None, None, ACTIVATIONS[None].code


class Layer(NamedTuple):
    """Fills a `Layer` of csrc/conv/narrow/narrow.h."""

    geometry: Geometry
    dtype: int
    x_is_planar: bool
    y_is_planar: bool
    weight_strides: tuple[int, ...]
    tiling: Tiling

    def __str__(self) -> str:
        return "{}x{}x{}/slabs{}".format(*self.tiling)


class Forward(NamedTuple):
    launcher: str
    layer: Layer

    def run(self, device: int, call: Call) -> None:
        x, weight, y, bias, residual, kept, activation, _, _ = call
        fusion = bias, residual, kept, ACTIVATIONS[activation].code
        launch(self.launcher, device, x, weight, y, fusion, self.layer)

    def __str__(self) -> str:
        return str(self.layer)


class InputGradient(Forward):
    def run(self, device: int, call: Call) -> None:
        launch(self.launcher, device, call.y, call.weight, call.x_grad, _UNFUSED, self.layer)


class WeightGradient(NamedTuple):
    launcher: str
    layer: Layer
    sums: PartialSum

    def run(self, device: int, call: Call) -> None:
        launcher, layer, sums = self
        tensors = call.x, call.y, sums.empty(call.y), call.weight_grad, call.bias
        launch(launcher, device, *tensors, layer, sums)

    def __str__(self) -> str:
        return str(self.layer)


def bound(setting: Setting, choice: Choice) -> tuple[Config, PartialSum | None]:
    _, problem, x_is_planar, y_is_planar = setting
    g, launcher = problem.geometry, choice.kernel.name
    strides = problem.weight_strides or problem.weight_grad_strides
    layer = Layer(g, DTYPE_CODES[problem.dtype], x_is_planar, y_is_planar, strides, choice.tiling)
    if problem.kind == FORWARD:
        return Forward(launcher, layer), None
    if problem.kind == INPUT_GRADIENT:
        return InputGradient(launcher, layer), None
    axes = weight_axes(g.weight_shape, strides, NCHW if g.groups == 1 else NHWC)
    parts = choice.tiling.workers * choice.parts
    sums = partial_sum(axes, parts, problem.dtype, g.filters * problem.biased)
    return WeightGradient(launcher, layer, sums), sums
