"""The linear layer with a compressed weight."""

from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.types import Device

from hpc_ops.runtime.activations import activation_named
from hpc_ops.runtime.errors import bad_argument, check_shape
from hpc_ops.runtime.modules import change_class
from hpc_ops.sparse.structured import functions
from hpc_ops.sparse.structured.layout import check_compressed, names_places, stored_layout
from hpc_ops.sparse.structured.tensor import CompressedTensor

_NAME = "sparse.Linear"
# Of the state dict. It changes with the order of values or metadata in memory.
_LAYOUT_VERSION = 1


class Linear(Module):
    """A linear layer that stores and trains only the kept values, so its pattern never changes.

    The constructor prunes the weight that `torch.nn.Linear` would start with.
    """

    in_features: int
    out_features: int
    values: Parameter
    metadata: Tensor
    # The version, the size of a group and the weight's shape, to tell a state dict that differs.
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
        pattern: str = "2:4",
        activation: str | None = None,
    ) -> None:
        super().__init__()
        activation_named(_NAME, activation)
        self.activation = activation
        dense = torch.nn.Linear(in_features, out_features, bias, device, dtype)
        self.register_parameter("bias", dense.bias)
        fill(self, functions.compress(dense.weight.detach(), pattern, prune=True), True)

    @classmethod
    def from_dense(
        cls, layer: torch.nn.Linear, pattern: str = "2:4", *, method: str | None = "rows"
    ) -> Self:
        """A new layer, which shares the bias. With no `method`, the weight must be pruned."""
        weight, activation = compressed(layer, pattern, method), getattr(layer, "activation", None)
        new = cls.from_compressed(weight, layer.bias, activation=activation)
        new.values.requires_grad_(layer.weight.requires_grad)
        return new.train(layer.training)

    @classmethod
    def from_compressed(
        cls, weight: CompressedTensor, bias: Tensor | None = None, *, activation: str | None = None
    ) -> Self:
        layer = cls(1, 1, False, "meta", activation=activation)
        fill(layer, weight, True)
        if bias is not None:
            check_shape(_NAME, "bias", bias, (weight.rows,))
            layer.bias = bias if isinstance(bias, Parameter) else Parameter(bias)
        return layer

    @property
    def weight(self) -> CompressedTensor:
        return CompressedTensor(self.values, self.metadata, self.out_features, self.in_features)

    def forward(self, input: Tensor, *, residual: Tensor | None = None) -> Tensor:
        return functions.linear(
            input, self.weight, self.bias, activation=self.activation, residual=residual
        )

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, pattern={self.weight.pattern!r}"
        ) + (f", activation={self.activation!r}" if self.activation else "")

    def _layout(self) -> list[int]:
        group = stored_layout(self.values).group
        return [_LAYOUT_VERSION, group, self.out_features, self.in_features]

    def _misfit(self, state: dict[str, Any], prefix: str) -> str | None:
        layout, metadata = state.get(prefix + "layout"), state.get(prefix + "metadata")
        if layout is not None and not layout.is_meta and layout.tolist() != self._layout():
            return (
                f"`{prefix}layout` (version, group, out_features, in_features) to be "
                f"{self._layout()}, got {layout.tolist()}"
            )
        if metadata is not None and not metadata.is_meta:
            if metadata.dtype != torch.int32:
                return f"`{prefix}metadata` to have dtype torch.int32, got {metadata.dtype}"
            if not names_places(metadata, self.weight.pattern):
                return f"`{prefix}metadata` to name the places of each group, got damaged codes"
        return None

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        if misfit := self._misfit(state, prefix):
            args[4].append(f"hpc_ops.{_NAME}: expected {misfit}")
        else:
            super()._load_from_state_dict(state, prefix, *args)


def compressed(layer: Any, pattern: str, method: str | None) -> CompressedTensor:
    dense = layer.weight.detach()
    if method not in (None, "rows"):
        dense = functions.prune(dense, pattern, method=method)
    return functions.compress(dense, pattern, prune=method is not None)


def fill(layer: Any, weight: CompressedTensor, trains: bool) -> None:
    """Makes a linear layer a sparse one. Its bias, its hooks and its identity stay."""
    functions.check_weight(_NAME, weight)
    check_compressed(_NAME, weight.values, weight.metadata, weight.rows, weight.columns)
    if len(weight.shape) != 2 or not weight.dtype.is_floating_point:
        raise bad_argument(_NAME, "weight", "be one matrix of floats", weight)
    if not isinstance(layer, Linear):
        del layer.weight
        change_class(layer, Linear)
    layer.out_features, layer.in_features = weight.shape
    layer.values = Parameter(weight.values.detach(), trains)
    layer.register_buffer("metadata", weight.metadata)
    layout = torch.tensor(layer._layout(), dtype=torch.int32, device=weight.device)
    layer.register_buffer("layout", layout)
