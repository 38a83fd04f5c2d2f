"""The holder of a quantized tensor's parts."""

import json
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from hpc_ops.quant.conversion import dequantize_op
from hpc_ops.quant.formats import (
    PER_TENSOR,
    STORED_AS,
    Block,
    Granularity,
    column_count,
    granularity_of,
)
from hpc_ops.runtime.holders import run


@dataclass(eq=False, repr=False)
class QuantizedTensor:
    """Stands for `(data - zero_point) * scale`. All dimensions but the last make its rows."""

    # int8, a float8, or uint8 with two INT4 codes in each, in the order of packing.py.
    data: Tensor
    # fp32, [blocks down, blocks across].
    scale: Tensor
    # int8, shaped as the scales. None stands for 0, or for 8 among INT4's codes of 0 to 15.
    zero_point: Tensor | None = None
    # The rows and the columns that share a scale; 0 stands for all of them.
    block: Block = PER_TENSOR
    # What it was quantized from.
    dtype: torch.dtype = torch.float32
    # The unused INT4 places at the end of each row of `data`.
    padding: int = 0

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.data.shape[:-1], column_count(self.data, self.padding)))

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def format(self) -> str:
        return STORED_AS[self.data.dtype].name

    @property
    def granularity(self) -> Granularity:
        return granularity_of(self.block)

    @property
    def symmetric(self) -> bool:
        return self.zero_point is None

    @property
    def nbytes(self) -> int:
        parts = self.data, self.scale, self.zero_point
        return sum(part.nbytes for part in parts if part is not None)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The values, by default in the dtype that they were quantized from."""
        parts = self.data, self.scale, self.zero_point, self.block, self.padding
        return run(
            "quant.dequantize", dequantize_op, dtype or self.dtype, *parts, dtype or self.dtype
        )

    def to(self, device: torch.device | str | int) -> "QuantizedTensor":
        device = torch.device(device)
        zero_point = None if self.zero_point is None else self.zero_point.to(device)
        data, scale = self.data.to(device), self.scale.to(device)
        return replace(self, data=data, scale=scale, zero_point=zero_point)

    def __repr__(self) -> str:
        return (
            f"QuantizedTensor({self.format}, shape={list(self.shape)}, "
            f"granularity={self.granularity!r}, symmetric={self.symmetric}, dtype={self.dtype}, "
            f"device={self.device})"
        )


_PARTS = "data", "scale", "zero_point"


def _flatten(tensor: QuantizedTensor) -> tuple[list[Any], Any]:
    parts = [tensor.data, tensor.scale, tensor.zero_point]
    return parts, (tensor.block, tensor.dtype, tensor.padding)


def _flatten_with_keys(tensor: QuantizedTensor) -> tuple[list[tuple[Any, Any]], Any]:
    parts, context = _flatten(tensor)
    return list(zip(map(pytree.GetAttrKey, _PARTS), parts, strict=True)), context


def _dump_context(context: Any) -> str:
    block, dtype, padding = context
    return json.dumps([block, str(dtype).removeprefix("torch."), padding])


def _load_context(text: str) -> Any:
    block, dtype, padding = json.loads(text)
    return tuple(block), getattr(torch, dtype), padding


# `register_dataclass` would make the dtype an input, which torch.export does not take.
pytree.register_pytree_node(
    QuantizedTensor,
    _flatten,
    lambda parts, context: QuantizedTensor(*parts, *context),
    serialized_type_name="hpc_ops.quant.QuantizedTensor",
    to_dumpable_context=_dump_context,
    from_dumpable_context=_load_context,
    flatten_with_keys_fn=_flatten_with_keys,
)
