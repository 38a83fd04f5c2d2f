"""`conv2d` and `conv1d`: torch's argument rules, and the fused keywords, mapped onto one op."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hpc_ops.conv.forward import convolution
from hpc_ops.conv.geometry import checked_geometry
from hpc_ops.conv.planning import ALGORITHMS, SPECIALISTS
from hpc_ops.runtime.activations import activation_named
from hpc_ops.runtime.errors import bad_argument, check_broadcasts
from hpc_ops.runtime.routing import Unsupported, public

Sizes = int | Sequence[int]

_public = partial(public, algorithms=ALGORITHMS, specialists=SPECIALISTS, autocast="lower")
_EMPTY = Unsupported("the input has no channels or no pixels")


def _stock(op: str, convolve: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def call(
        *args: Any, activation: str | None = None, residual: Tensor | None = None, **keywords: Any
    ) -> Tensor:
        return _finished(op, convolve(*args, **keywords), residual, activation)

    return call


def _finished(op: str, out: Tensor, residual: Tensor | None, activation: str | None) -> Tensor:
    activate = activation_named(op, activation).stock
    if residual is not None:
        check_broadcasts(op, "residual", residual, out.shape)
        out = out + residual
    return activate(out)


def _stock_conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    if isinstance(padding, str) and padding == "causal":
        _is_batched("conv1d", input, weight, 3)
        (step,) = _sizes("conv1d", "dilation", dilation, 1)
        # In two dimensions, where torch keeps the input's format.
        x = F.pad(input.unsqueeze(-2), (step * (weight.shape[-1] - 1), 0))
        window = (1, *_sizes("conv1d", "stride", stride, 1)), 0, (1, step), groups
        return F.conv2d(x, weight.unsqueeze(-2), bias, *window).squeeze(-2)
    return F.conv1d(input, weight, bias, stride, padding, dilation, groups)


@_public(_stock("conv2d", F.conv2d))
def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    algorithm: str | None = None,
) -> Tensor | Unsupported:
    """`activation(convolution + bias + residual)`; a drop-in for `F.conv2d`."""
    is_batched = _is_batched("conv2d", input, weight, 4)
    if not input.numel() and 0 in input.shape[-3:]:
        return _EMPTY
    stride = _sizes("conv2d", "stride", stride, 2)
    dilation = _sizes("conv2d", "dilation", dilation, 2)
    if isinstance(padding, str):
        padding = _named_padding("conv2d", padding, weight.shape[2:], stride, dilation)
    else:
        padding = _sizes("conv2d", "padding", padding, 2) * 2
    window = stride, padding, dilation, _integer("conv2d", "groups", groups)
    if is_batched:
        return _fused("conv2d", input, weight, bias, residual, window, activation, algorithm)
    if residual is not None:
        _check_rank("conv2d", residual, input)
    return _fused("conv2d", input[None], weight, bias, residual, window, activation, algorithm)[0]


@_public(_stock("conv1d", _stock_conv1d))
def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    algorithm: str | None = None,
) -> Tensor | Unsupported:
    """`activation(convolution + bias + residual)`; a drop-in for `F.conv1d`.

    `padding="causal"` pads on the left alone, so that no output sees a later input.
    """
    is_batched = _is_batched("conv1d", input, weight, 3)
    if not input.numel() and 0 in input.shape[-2:]:
        return _EMPTY
    stride = 1, *_sizes("conv1d", "stride", stride, 1)
    dilation = 1, *_sizes("conv1d", "dilation", dilation, 1)
    caller, kernel = "conv1d", weight.shape[2]
    if not isinstance(padding, str):
        padding = (0, *_sizes("conv1d", "padding", padding, 1)) * 2
    elif padding == "causal":
        caller, padding = "causal", (0, dilation[1] * (kernel - 1), 0, 0)
    else:
        padding = _named_padding("conv1d", padding, (1, kernel), stride, dilation)
    window = stride, padding, dilation, _integer("conv1d", "groups", groups)
    if residual is not None:
        _check_rank("conv1d", residual, input)
        residual = residual.unsqueeze(-2) if residual.dim() else residual
    x = (input if is_batched else input[None]).unsqueeze(2)
    out = _fused(caller, x, weight.unsqueeze(2), bias, residual, window, activation, algorithm)
    return out.squeeze(2) if is_batched else out[0, :, 0]


def _is_batched(op: str, x: Tensor, weight: Tensor, dims: int) -> bool:
    try:
        if (x.dim(), weight.dim()) == (dims, dims):
            return True
    except AttributeError:
        argument, value = ("weight", weight) if isinstance(x, Tensor) else ("input", x)
        raise bad_argument(op, argument, "be a tensor", type(value).__name__, TypeError) from None
    if x.dim() != dims and x.dim() != dims - 1:
        expected = f"have {dims} dimensions, or {dims - 1} without a batch"
        raise bad_argument(op, "input", expected, f"shape {list(x.shape)}")
    if weight.dim() != dims:
        raise bad_argument(op, "weight", f"have {dims} dimensions", f"shape {list(weight.shape)}")
    return False


def _check_rank(op: str, residual: Tensor, x: Tensor) -> None:
    if residual.dim() > x.dim():
        expected = f"have at most {x.dim()} dimensions"
        raise bad_argument(op, "residual", expected, f"shape {list(residual.shape)}")


def _check_residual(op: str, residual: Tensor, shape: tuple[int, ...]) -> None:
    if op == "conv1d" and residual.dim():  # The message leaves out the height that was added.
        residual, shape = residual.squeeze(-2), (*shape[:2], shape[3])
    check_broadcasts(op, "residual", residual, shape)


def _integer(op: str, argument: str, value: Any) -> int:
    if type(value) is int or isinstance(value, torch.SymInt):
        return value  # type: ignore[return-value]
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise bad_argument(op, argument, "hold whole numbers", repr(value), TypeError)
    return operator.index(value)


def _sizes(op: str, argument: str, value: Any, count: int) -> tuple[int, ...]:
    if type(value) is int:
        return (value,) * count
    if type(value) is tuple and len(value) == count and type(value[0]) is type(value[-1]) is int:
        return value
    if not isinstance(value, tuple | list):
        return (_integer(op, argument, value),) * count
    if len(value) != count and len(value) != 1:
        raise bad_argument(op, argument, f"be one number or a list of {count}", list(value))
    first = _integer(op, argument, value[0])
    return (first,) if count == 1 else (first, _integer(op, argument, value[-1]))


def _named_padding(
    op: str, name: str, kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> tuple[int, ...]:
    if name == "valid":
        return 0, 0, 0, 0
    if name != "same":
        names = "'valid', 'same' or 'causal'" if op == "conv1d" else "'valid' or 'same'"
        raise bad_argument(op, "padding", f"be numbers, {names}", repr(name))
    if stride[0] != 1 or stride[1] != 1:
        raise bad_argument(op, "stride", "be 1 with padding='same'", list(stride[op == "conv1d" :]))
    rows, columns = dilation[0] * (kernel[0] - 1), dilation[1] * (kernel[1] - 1)
    return rows // 2, columns // 2, rows - rows // 2, columns - columns // 2


def _fused(
    caller: str,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    window: tuple[Any, ...],
    activation: str | None,
    algorithm: str | None,
) -> Tensor:
    op = "conv2d" if caller == "conv2d" else "conv1d"
    if residual is not None:
        if residual.dtype != x.dtype:  # Such as an fp32 residual stream under autocast.
            plain = _fused(caller, x, weight, bias, None, window, None, algorithm)
            _check_residual(op, residual, plain.shape)
            return _finished(op, plain, residual, activation)
        shape = checked_geometry(op, x.shape, weight.shape, *window).y_shape
        if residual.shape != shape:
            _check_residual(op, residual, shape)
            residual = residual.expand(shape)
    keep = (
        activation is not None
        and activation_named(op, activation).saves_input
        and torch.is_grad_enabled()
        and any(t is not None and t.requires_grad for t in (x, weight, bias, residual))
    )
    return convolution(x, weight, bias, residual, *window, activation, keep, caller, algorithm)[0]
