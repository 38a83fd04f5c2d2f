"""The op that gives the input's gradient if it gets the weight, and the weight's if the input."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from hpc_ops.conv import planning, reference
from hpc_ops.conv.formats import NCHW, NHWC, dense_strides
from hpc_ops.conv.geometry import Geometry, checked_geometry, is_empty
from hpc_ops.conv.problem import GRADIENTS, INPUT_GRADIENT, WEIGHT_GRADIENT, Call
from hpc_ops.conv.reference import Gradients
from hpc_ops.runtime.errors import bad_argument, check_dtype, check_shape
from hpc_ops.runtime.prepared import Kernel, PreparedOp
from hpc_ops.runtime.routing import FLOAT_DTYPES

Sizes = Sequence[int]

WINDOW_SCHEMA = "SymInt[2] stride, SymInt[4] padding, SymInt[2] dilation, SymInt groups"
_NAME = "conv2d_backward"
_remembered = lru_cache(4096)(checked_geometry)


def _geometry(
    x_shape: Sizes, shape: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, groups: int
) -> Geometry:
    window = tuple(stride), tuple(padding), tuple(dilation), groups
    try:
        return _remembered(_NAME, tuple(x_shape), tuple(shape), *window)
    except TypeError:  # Symbolic sizes have no hash.
        return checked_geometry(_NAME, x_shape, shape, *window)


def _outputs(grad: Tensor, x: Tensor | None, weight: Tensor | None, *rest: Any) -> Gradients:
    x_shape, weight_shape, *window, channels_last, weight_channels_last, sums, _ = rest
    g = _geometry(x_shape, weight_shape, *window)
    check_shape(_NAME, "grad", grad, g.y_shape)
    x_grad = weight_grad = None
    if weight is not None:
        check_dtype(_NAME, "weight", weight, grad.dtype)
        check_shape(_NAME, "weight", weight, tuple(weight_shape))
        x_grad = _empty(grad, x_shape, channels_last)
    if x is not None:
        check_dtype(_NAME, "input", x, grad.dtype)
        check_shape(_NAME, "input", x, tuple(x_shape))
        weight_grad = _empty(grad, weight_shape, weight_channels_last)
    elif sums or weight is None:
        raise bad_argument(_NAME, "input", "be given with `sums`, or without `weight`", None)
    return x_grad, weight_grad, grad.new_empty(g.filters) if sums else None


def _empty(like: Tensor, shape: Sizes, channels_last: bool) -> Tensor:
    return like.new_empty_strided(shape, dense_strides(shape, NHWC if channels_last else NCHW))


def _prepare(
    _: Gradients, grad: Tensor, x: Tensor | None, weight: Tensor | None, *rest: Any
) -> Kernel:
    check_dtype(_NAME, "grad", grad, *FLOAT_DTYPES)
    device, geometry, preferred = grad.get_device(), _geometry(*rest[:6]), rest[-1]
    kind = INPUT_GRADIENT if x is None else WEIGHT_GRADIENT if weight is None else GRADIENTS
    run = planning.Pass(device, kind, geometry, None, preferred).run

    def kernel(outputs: Gradients, args: tuple[Any, ...]) -> None:
        x_grad, weight_grad, bias_grad = outputs
        run(Call(args[1], args[2], args[0], bias_grad, None, None, None, x_grad, weight_grad))

    return _fill_zeros if is_empty(_NAME, geometry) else kernel


def _fill_zeros(outputs: Gradients, _: tuple[Any, ...]) -> None:
    for output in outputs:
        if output is not None:
            output.zero_()


def _reference(grad: Tensor, x: Tensor | None, weight: Tensor | None, *rest: Any) -> Gradients:
    x_shape, weight_shape, stride, padding, dilation, groups, _, _, sums, _ = rest
    wanted = weight is not None, x is not None, sums
    x = grad.new_empty(1).expand(x_shape) if x is None else x
    weight = grad.new_empty(1).expand(weight_shape) if weight is None else weight
    return reference.gradients(grad, x, weight, stride, padding, dilation, groups, wanted)


backward = PreparedOp(
    f"{_NAME}(Tensor grad, Tensor? input, Tensor? weight, SymInt[4] input_size, "
    f"SymInt[4] weight_size, {WINDOW_SCHEMA}, bool channels_last, bool weight_channels_last, "
    "bool sums, str? algorithm) -> (Tensor?, Tensor?, Tensor?)",
    outputs=_outputs,
    prepare=_prepare,
    reference=_reference,
)


@register_flop_formula(torch.ops.hpc_ops.conv2d_backward)
def _flops(grad: torch.Size, x: Any, weight: Any, _: Any, size: Sizes, *__: Any, **___: Any) -> int:
    passes = (x is not None) + (weight is not None)
    return 2 * passes * grad.numel() * size[1] * size[2] * size[3]
