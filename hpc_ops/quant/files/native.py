"""`save` and `load`. docs/quantization.md describes the layout."""

import json
import os
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module
from torch.types import Device

from hpc_ops.quant.files import container
from hpc_ops.quant.files.container import CheckpointError, refusal
from hpc_ops.quant.files.installing import dense_state, derived_buffers, install, key_of
from hpc_ops.quant.formats import FORMATS, INT4, block_of, padding_of, scale_shape
from hpc_ops.quant.module import Contents, Linear
from hpc_ops.quant.packing import pack_int4, to_bytes, to_nibbles, unpack_int4
from hpc_ops.quant.tensor import QuantizedTensor
from hpc_ops.runtime.errors import bad_argument
from hpc_ops.runtime.modules import check_module

VERSION = 1
_METADATA_KEY = "hpc_ops.quant"
_DTYPES = {name: getattr(torch, name) for name in ("bfloat16", "float16", "float32", "float64")}


def save(model: Module, path: str | os.PathLike[str]) -> None:
    """Writes the whole model, quantized layers and all the rest, as one safetensors file."""
    check_module("quant.save", model)
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, Linear)}
    derived = derived_buffers(model)
    tensors: dict[str, Tensor] = {}
    aliases: dict[str, str] = {}
    first_names: dict[int, str] = {}
    for name, tensor in (dense_state(model, set(layers.values())) | derived).items():
        first = first_names.setdefault(id(tensor), name)
        if first == name:
            tensors[name] = _on_host(name, tensor)
        else:
            aliases[name] = first
    for name, layer in layers.items():
        for attribute, part in _stored_parts(layer).items():
            if part is not None:
                tensors[key_of(name, attribute)] = _on_host(key_of(name, attribute), part)
    index = {
        "version": VERSION,
        "layers": {name: _description(layer) for name, layer in layers.items()},
        "aliases": aliases,
        "derived": list(derived),
    }
    container.write(Path(path), tensors, {"format": "pt", _METADATA_KEY: json.dumps(index)})


def load(model: Module, path: str | os.PathLike[str], *, device: Device = None) -> None:
    """Fills a model of the saved one's architecture, and quantizes the layers that were.

    What the model has on the meta device goes to `device`, by default the CPU. A file that does
    not fit raises `CheckpointError` and leaves the model as it was.
    """
    check_module("quant.load", model)
    path = Path(path)
    tensors, metadata = container.read(path)
    if _METADATA_KEY not in metadata:
        problem = "quant.save did not write it. For GPTQ or AWQ, use quant.load_checkpoint"
        raise refusal(path, problem)
    part = "metadata"
    try:
        index = json.loads(metadata[_METADATA_KEY])
        if index["version"] != VERSION:
            raise refusal(path, f"it has version {index['version']}, and this release {VERSION}")
        for alias, first in index["aliases"].items():
            tensors[alias] = tensors[first]
        derived = {name: tensors.pop(name) for name in index["derived"]}
        layers = {}
        for name, description in index["layers"].items():
            part = f"description of `{key_of(name, 'weight')}`"
            layers[name] = _contents(path, name, description, tensors)
    except CheckpointError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise refusal(path, f"its {part} is damaged ({type(error).__name__}: {error})") from None
    install(model, path, layers, tensors, derived, device)


def _on_host(name: str, tensor: object) -> Tensor:
    if not isinstance(tensor, Tensor) or tensor.is_meta:
        got = "a meta tensor" if isinstance(tensor, Tensor) else type(tensor).__name__
        raise bad_argument("quant.save", name, "be a tensor with values", got, ValueError)
    # safetensors refuses tensors that share a storage.
    is_part = tensor.untyped_storage().nbytes() != tensor.nbytes
    return tensor.detach().to("cpu", copy=is_part).contiguous()


def _stored_parts(layer: Linear) -> dict[str, Tensor | None]:
    weight = layer.weight
    data = weight.data
    if weight.format == INT4.name:
        codes = unpack_int4(data, layer.in_features)
        data = to_bytes(F.pad(codes, (0, layer.in_features % 2)))
    return {
        "weight": data,
        "weight_scale": weight.scale,
        "weight_zero_point": weight.zero_point,
        "input_order": layer.input_order,
    }


def _description(layer: Linear) -> dict[str, Any]:
    weight = layer.weight
    return {
        "shape": list(weight.shape),
        "dtype": str(weight.dtype).removeprefix("torch."),
        "format": weight.format,
        "granularity": weight.granularity,
        "symmetric": weight.symmetric,
        "reordered": layer.input_order is not None,
        "input_format": layer.input_format,
        "input_granularity": layer.input_granularity,
    }


def _contents(path: Path, name: str, described: Any, tensors: dict[str, Tensor]) -> Contents:
    """Takes the layer's tensors out of `tensors`."""

    def take(attribute: str, dtype: torch.dtype, *shape: int) -> Tensor:
        key = key_of(name, attribute)
        if key not in tensors:
            raise refusal(path, f"it lacks tensor `{key}`")
        tensor = tensors.pop(key)
        if (tensor.dtype, tensor.shape) != (dtype, shape):
            got = f"{tensor.dtype} {list(tensor.shape)}"
            raise refusal(path, f"its tensor `{key}` should be {dtype} {list(shape)}, and is {got}")
        return tensor

    rows, columns = described["shape"]
    format, block = FORMATS[described["format"]], block_of("quant.load", described["granularity"])
    blocks = scale_shape(rows, columns, block)
    if format == INT4:
        pairs = take("weight", torch.uint8, rows, (columns + 1) // 2)
        data = pack_int4(to_nibbles(pairs)[:, :columns])
    else:
        data = take("weight", format.dtype, rows, columns)
    weight = QuantizedTensor(
        data,
        take("weight_scale", torch.float32, *blocks),
        None if described["symmetric"] else take("weight_zero_point", torch.int8, *blocks),
        block,
        _DTYPES[described["dtype"]],
        padding_of(format.dtype, columns),
    )
    order = take("input_order", torch.int32, columns) if described["reordered"] else None
    along = described["input_granularity"]
    along = (along[0], along[1]) if isinstance(along, list) else along
    contents = Contents(weight, described["input_format"], along, order)
    contents.check("quant.load", key_of(name, "weight"))
    return contents
