"""The quantized linear layer."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.types import Device

from hpc_ops.quant.formats import (
    FORMATS,
    Granularity,
    block_of,
    check_stored,
    format_named,
    padding_of,
)
from hpc_ops.quant.functions import check_quantized, quantize
from hpc_ops.quant.layer import linear
from hpc_ops.quant.tensor import QuantizedTensor
from hpc_ops.runtime.activations import activation_named
from hpc_ops.runtime.errors import bad_argument, check_dtype, check_shape
from hpc_ops.runtime.modules import change_class

_NAME = "quant.Linear"
# Of the state dict. It changes with the order of codes in memory.
_LAYOUT_VERSION = 1
# The state dict's entries for the weight.
BUFFERS = "codes", "scale_bits", "zero_point", "input_order", "layout"


class Contents(NamedTuple):
    """What makes a layer quantized."""

    weight: QuantizedTensor
    input_format: str | None = None
    input_granularity: Granularity = "row"
    # Column j of the weight meets column input_order[j] of the input.
    input_order: Tensor | None = None

    def check(self, op: str, name: str = "weight") -> None:
        weight, order = self.weight, self.input_order
        check_quantized(op, name, weight)
        if weight.data.dim() != 2:
            raise bad_argument(op, name, "be a matrix", f"shape {list(weight.shape)}")
        columns = weight.shape[1]
        check_stored(op, name, weight.data, weight.scale, weight.zero_point, weight.block, columns)
        if self.input_format is not None:
            format_named(op, self.input_format, "input_format")
        block_of(op, self.input_granularity, "input_granularity")
        if order is not None:
            argument = name.removesuffix("weight") + "input_order"
            check_dtype(op, argument, order, torch.int32, torch.int64)
            check_shape(op, argument, order, (columns,))
            if (order.sort().values != torch.arange(columns, device=order.device)).any():
                raise bad_argument(op, argument, "name each column once", "other numbers")


class Linear(Module):
    """A linear layer with a frozen, quantized weight. Gradients reach the input and the bias.

    With `input_format` it quantizes each input too. The constructor gives a weight of zeros, for a
    state dict to fill; `from_float` and `from_quantized` give a real one.
    """

    in_features: int
    out_features: int
    format: str
    block: tuple[int, int]
    dtype: torch.dtype
    input_format: str | None
    input_granularity: Granularity
    # The buffers are integers, so that a cast of the model leaves them alone.
    codes: Tensor
    scale_bits: Tensor
    zero_point: Tensor | None
    input_order: Tensor | None
    # The version, the format, the block and the width, to tell a state dict that does not fit.
    layout: Tensor
    bias: Parameter | None
    activation: str | None = None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        format: str = "int8",
        granularity: Granularity = "row",
        symmetric: bool = True,
        input_format: str | None = None,
        input_granularity: Granularity = "row",
        activation: str | None = None,
    ) -> None:
        super().__init__()
        activation_named(_NAME, activation)
        self.activation = activation
        zeros = torch.zeros(out_features, in_features, device=device, dtype=dtype)
        self.register_parameter("bias", Parameter(zeros.new_zeros(out_features)) if bias else None)
        weight = quantize(zeros, format, granularity, symmetric)
        fill(self, Contents(weight, input_format, input_granularity))

    @classmethod
    def from_float(
        cls,
        layer: torch.nn.Linear,
        format: str = "int8",
        granularity: Granularity = "row",
        symmetric: bool = True,
        **options: Any,
    ) -> Self:
        """A new layer, which shares the bias. The options are those of `from_quantized`."""
        options.setdefault("activation", getattr(layer, "activation", None))
        weight = quantize(layer.weight, format, granularity, symmetric)
        return cls.from_quantized(weight, layer.bias, **options).train(layer.training)

    @classmethod
    def from_quantized(
        cls,
        weight: QuantizedTensor,
        bias: Tensor | None = None,
        *,
        input_format: str | None = None,
        input_granularity: Granularity = "row",
        input_order: Tensor | None = None,
        activation: str | None = None,
    ) -> Self:
        """Column j of the weight meets column `input_order[j]` of the input, if that is given."""
        layer = cls(0, 0, False, "cpu", activation=activation)
        fill(layer, Contents(weight, input_format, input_granularity, input_order))
        if bias is not None:
            check_shape(_NAME, "bias", bias, weight.shape[:1])
            layer.bias = bias if isinstance(bias, Parameter) else Parameter(bias, False)
        return layer

    @property
    def weight(self) -> QuantizedTensor:
        """A view of the buffers, with its columns in `input_order`."""
        stored, codes = FORMATS[self.format].dtype, self.codes
        data = codes if codes.dtype == stored else codes.view(stored)
        scale, padding = self.scale_bits.view(torch.float32), padding_of(stored, self.in_features)
        return QuantizedTensor(data, scale, self.zero_point, self.block, self.dtype, padding)

    def forward(self, input: Tensor | QuantizedTensor, *, residual: Tensor | None = None) -> Tensor:
        """An input that comes quantized is taken as it is."""
        is_float, order = isinstance(input, Tensor), self.input_order
        if order is not None:
            if input.shape[-1:] != order.shape:
                raise bad_argument(_NAME, "input", f"end in size {len(order)}", list(input.shape))
            input = (input if isinstance(input, Tensor) else input.dequantize())[..., order]
        out = linear(
            input,
            self.weight,
            self.bias,
            activation=self.activation if residual is None else None,
            input_format=self.input_format if is_float else None,
            input_granularity=self.input_granularity,
        )
        if residual is None:
            return out
        return activation_named(_NAME, self.activation).stock(out + residual)

    def extra_repr(self) -> str:
        weight = self.weight
        options = {"input_format": self.input_format, "activation": self.activation}
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, format={self.format!r}, "
            f"granularity={weight.granularity!r}, symmetric={weight.symmetric}"
        ) + "".join(f", {name}={value!r}" for name, value in options.items() if value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.dtype = fn(torch.empty(0, dtype=self.dtype, device=self.codes.device)).dtype
        return super()._apply(fn, recurse)

    def _layout(self) -> list[int]:
        return [_LAYOUT_VERSION, FORMATS[self.format].code, *self.block, self.in_features]

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        layout, errors = state.get(prefix + "layout"), args[4]
        if layout is not None and not layout.is_meta and layout.tolist() != self._layout():
            errors.append(
                f"hpc_ops.{_NAME}: expected `{prefix}layout` (version, format, block rows, block "
                f"columns, in_features) to be {self._layout()}, got {layout.tolist()}. "
                "quant.save and quant.load carry a model across schemes and versions."
            )
            return
        if (order := state.get(prefix + "input_order")) is not None and self.input_order is None:
            self.input_order = torch.empty_like(order, device=self.codes.device)
        super()._load_from_state_dict(state, prefix, *args)


def fill(layer: Any, contents: Contents, in_place: bool = False) -> None:
    """Makes a linear layer a quantized one. Its bias, its hooks and its identity stay.

    `in_place` writes into those of its buffers that fit, which a CUDA graph may have captured.
    """
    contents.check(_NAME)
    weight, layer.input_format, layer.input_granularity, order = contents
    if not isinstance(layer, Linear):
        del layer.weight
        change_class(layer, Linear)
    layer.out_features, layer.in_features = weight.shape
    layer.format, layer.block, layer.dtype = weight.format, weight.block, weight.dtype
    tensors = (
        weight.data.view(torch.uint8) if weight.data.is_floating_point() else weight.data,
        weight.scale.detach().contiguous().view(torch.int32),
        weight.zero_point,
        None if order is None else order.to(weight.device, torch.int32),
        torch.tensor(layer._layout(), dtype=torch.int32, device=weight.device),
    )
    for name, new in zip(BUFFERS, tensors, strict=True):
        old = getattr(layer, name, None) if in_place else None
        if old is not None and new is not None and _kind(old) == _kind(new):
            old.copy_(new)
        else:
            layer.register_buffer(name, new)


def _kind(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device
