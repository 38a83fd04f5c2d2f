"""The op behind both convolutions: activation(convolution + bias + residual).

Its `padding` is top, left, bottom and right. `caller` is "conv2d", "conv1d" or "causal": it names
the function in messages, and picks its rule for the output's memory format.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from hpc_ops.conv import planning, reference
from hpc_ops.conv.backward import WINDOW_SCHEMA, backward
from hpc_ops.conv.epilogue_gradient import epilogue_gradient
from hpc_ops.conv.formats import NCHW, NHWC, dense_strides, suggests_channels_last
from hpc_ops.conv.geometry import Geometry, Shape, checked_geometry, is_empty
from hpc_ops.conv.problem import FORWARD, Call
from hpc_ops.runtime.activations import ACTIVATIONS, activation_named
from hpc_ops.runtime.errors import bad_argument, check_dtype, check_shape
from hpc_ops.runtime.layout import aligned_copy
from hpc_ops.runtime.op import Gradient
from hpc_ops.runtime.planner import without_config
from hpc_ops.runtime.prepared import Kernel, PreparedOp
from hpc_ops.runtime.routing import FLOAT_DTYPES

# The second is the activation's input, if `keep` asks for it.
Outputs = tuple[Tensor, Tensor | None]
Sizes = Sequence[int]


class _Layer(NamedTuple):
    geometry: Geometry
    y_shape: Shape
    y_strides: Shape
    # Of the output and the input's gradient, and of the weight's gradient.
    channels_last: bool
    weight_channels_last: bool


@lru_cache(4096)
def _described(
    op: str, x_shape: Sizes, x_strides: Sizes, shape: Sizes, strides: Sizes, *window: Any
) -> _Layer:
    geometry = checked_geometry("conv2d" if op == "conv2d" else "conv1d", x_shape, shape, *window)
    of_weight = suggests_channels_last(shape, strides)
    # torch makes the input of a 1-D convolution contiguous before it looks at it.
    last = of_weight or (op != "conv1d" and suggests_channels_last(x_shape, x_strides))
    y_strides = dense_strides(geometry.y_shape, NHWC if last else NCHW)
    return _Layer(geometry, geometry.y_shape, y_strides, last, of_weight)


def _layer(
    op: str, x: Tensor, weight: Tensor, stride: Sizes, padding: Sizes, dilation: Sizes, groups: int
) -> _Layer:
    tensors = x.shape, x.stride(), weight.shape, weight.stride()
    key = op, *tensors, tuple(stride), tuple(padding), tuple(dilation), groups
    try:
        return _described(*key)
    except TypeError:  # Symbolic sizes have no hash.
        return _described.__wrapped__(*key)


def _outputs(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: int,
    activation: str | None,
    keep: bool,
    caller: str,
    algorithm: str | None,
) -> Outputs:
    _, shape, strides, _, _ = _layer(caller, x, weight, stride, padding, dilation, groups)
    op, dtype = "conv2d" if caller == "conv2d" else "conv1d", x.dtype
    check_dtype(op, "weight", weight, dtype)
    if bias is not None:
        check_dtype(op, "bias", bias, dtype)
        check_shape(op, "bias", bias, (shape[1],))
    if residual is not None:
        check_dtype(op, "residual", residual, dtype)
        check_shape(op, "residual", residual, shape)
    if activation is not None:
        activation_named(op, activation)
    elif keep:
        raise bad_argument(op, "keep", "be False where there is no activation", keep)
    return x.new_empty_strided(shape, strides), x.new_empty_strided(
        shape, strides
    ) if keep else None


def _prepare(results: Outputs, x: Tensor, weight: Tensor, *rest: Any) -> Kernel:
    check_dtype("conv2d", "input", x, *FLOAT_DTYPES)
    _, _, *window, activation, _, caller, algorithm = rest
    device, geometry = x.get_device(), _layer(caller, x, weight, *window).geometry
    if is_empty("conv2d", geometry):
        return lambda outputs, args: None
    run = planning.Pass(device, FORWARD, geometry, algorithm, None).run

    def kernel(outputs: Outputs, args: tuple[Any, ...]) -> None:
        bias = None if args[2] is None else aligned_copy(args[2])
        run(Call(args[0], args[1], outputs[0], bias, args[3], outputs[1], activation))

    return kernel


def _reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: int,
    activation: str | None,
    keep: bool,
    caller: str,
    algorithm: str | None,
) -> Outputs:
    total = reference.convolved(x, weight, bias, stride, padding, dilation, groups)
    if residual is not None:
        total = total + residual
    return ACTIVATIONS[activation].stock(total), total if keep else None


def _save(ctx: Any, inputs: Any, outputs: Outputs) -> None:
    x, weight, bias, residual, *window, activation, keep, caller, algorithm = inputs
    layer = _layer(caller, x, weight, *window)
    ctx.constants = x.shape, weight.shape, window, layer[-2:], activation, caller, algorithm
    if activation is None:
        activation_needs = None
    elif not ACTIVATIONS[activation].saves_input:
        activation_needs = outputs[0]
    elif keep:
        activation_needs = outputs[1]
    else:
        # A program exported without grad is being trained: backward redoes the convolution.
        ctx.save_for_backward(x, weight, None, bias, residual)
        return
    # Each factor serves only the other's gradient, so a frozen weight keeps no input alive.
    needs = ctx.needs_input_grad
    ctx.save_for_backward(x if needs[1] else None, weight if needs[0] else None, activation_needs)


def _backward(ctx: Any, grad: Any, kept_grad: Tensor | None) -> tuple[Any, ...]:
    x, weight, saved, *addends = ctx.saved_tensors
    needs_x, needs_weight, needs_bias, needs_residual = ctx.needs_input_grad[:4]
    x_shape, weight_shape, window, formats, activation, caller, algorithm = ctx.constants
    if addends:
        saved, _ = convolution.in_backward(x, weight, *addends, *window, None, False, caller, None)
    x_grad = weight_grad = bias_grad = None
    if activation is not None and grad is not None:
        sums = needs_bias and kept_grad is None
        grad, bias_grad = epilogue_gradient.in_backward(grad, saved, activation, sums)
    if kept_grad is not None:  # Only double backward reaches the kept output.
        grad = kept_grad if grad is None else grad + kept_grad
    sums = needs_bias and bias_grad is None
    if needs_x or needs_weight:
        factors = x if needs_weight else None, weight if needs_x else None
        options = *formats, sums and needs_weight, without_config(algorithm)
        x_grad, weight_grad, summed = backward.in_backward(
            grad, *factors, x_shape, weight_shape, *window, *options
        )
        bias_grad = bias_grad if summed is None else summed
    if sums and not needs_weight:
        _, bias_grad = epilogue_gradient.in_backward(grad, None, None, True)
    return x_grad, weight_grad, bias_grad, grad if needs_residual else None, *(None,) * 8


convolution = PreparedOp(
    f"conv2d(Tensor input, Tensor weight, Tensor? bias, Tensor? residual, {WINDOW_SCHEMA}, "
    "str? activation, bool keep, str caller, str? algorithm) -> (Tensor, Tensor?)",
    outputs=_outputs,
    prepare=_prepare,
    reference=_reference,
    gradient=Gradient(_save, _backward),
)


@register_flop_formula(torch.ops.hpc_ops.conv2d)
def _flops(_: torch.Size, weight_shape: torch.Size, *__: Any, out_shape: Any, **___: Any) -> int:
    return 2 * out_shape[0].numel() * weight_shape[1:].numel()
