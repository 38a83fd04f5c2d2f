"""Quantizes a whole model in place."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from hpc_ops import nn
from hpc_ops.quant.formats import Granularity, block_of
from hpc_ops.quant.functions import quantize
from hpc_ops.quant.module import Contents, Linear, fill
from hpc_ops.quant.report import LayerReport, QuantizationReport
from hpc_ops.quant.training import Fp8Linear
from hpc_ops.runtime.errors import check_choice
from hpc_ops.runtime.modules import Selector, check_module, selected

_NAME = "quant.quantize_model"
# A subclass of these has behaviour of its own, which would be lost.
PLAIN_LAYERS = torch.nn.Linear, nn.Linear, Fp8Linear


class _Scheme(NamedTuple):
    format: str
    granularity: Granularity
    symmetric: bool
    input_format: str | None


SCHEMES = {
    "w8a8": _Scheme("int8", "row", True, "int8"),
    "fp8": _Scheme("fp8", "row", True, "fp8"),
    "w8a16": _Scheme("int8", "row", True, None),
    "w4a16": _Scheme("int4", 128, False, None),
}


def quantize_model(
    model: Module,
    scheme: str,
    *,
    skip: Selector | Iterable[Selector] = (),
    granularity: Granularity | None = None,
    symmetric: bool | None = None,
) -> QuantizationReport:
    """Turns each linear layer into a `quant.Linear`, in place, and lets go of its dense weight.

    A layer whose weight is tied to another module's is left alone. Print the report to see each
    layer's size and error, and why any was left.

    Args:
        model: the model, or a single layer.
        scheme: "w8a8", "fp8", "w8a16" or "w4a16".
        skip: module names, as in `named_modules()`, or classes to leave alone with all they hold.
        granularity: of the weights, in place of the scheme's. Inputs follow its groups of columns.
        symmetric: in place of the scheme's choice for the weights.
    """
    check_module(_NAME, model)
    check_choice(_NAME, "scheme", scheme, tuple(SCHEMES))
    usual = SCHEMES[scheme]
    granularity = usual.granularity if granularity is None else granularity
    request = usual.format, granularity, usual.symmetric if symmetric is None else symmetric
    inputs = usual.input_format, block_of(_NAME, granularity)[1] or "row"
    spared, owners = selected(_NAME, model, skip), owners_of(model)

    layers, left = [], {}
    for name, layer in list(model.named_modules()):
        if not isinstance(layer, torch.nn.Linear | Linear):
            continue
        reason = "it is covered by `skip`" if layer in spared else _why_left(name, layer, owners)
        if reason is None:
            layers.append(_quantized(name, layer, request, inputs))
        else:
            left[name] = reason
    close_fast_paths(model)
    return QuantizationReport(scheme, tuple(layers), left)


def _quantized(name: str, layer: Any, request: Any, inputs: Any) -> LayerReport:
    dense = layer.weight.detach()
    weight = quantize(dense, *request)
    error = float("nan")
    if not dense.is_meta:
        lost = weight.dequantize(torch.float32).sub_(dense).norm().item()
        error = lost and lost / torch.linalg.vector_norm(dense.float()).item()
    fill(layer, Contents(weight, *inputs))
    return LayerReport(name, (*dense.shape,), dense.nbytes, weight.nbytes, error)


def _place(tensor: Tensor) -> Any:
    """Equal for tied tensors. Those that only share a storage, as loaded ones may, are not tied."""
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return (tensor.device, tensor.data_ptr()) if is_plain and tensor.data_ptr() else id(tensor)


def owners_of(model: Module) -> dict[Any, list[str]]:
    owners = defaultdict(list)
    for name, module in model.named_modules():
        own = {"prefix": name, "recurse": False, "remove_duplicate": False}
        for key, tensor in chain(module.named_parameters(**own), module.named_buffers(**own)):
            owners[_place(tensor)].append(key)
    return owners


def _why_left(name: str, layer: Any, owners: dict[Any, list[str]]) -> str | None:
    if isinstance(layer, Linear):
        return "it is already quantized"
    return why_kept_dense(name, layer, owners)


def why_kept_dense(name: str, layer: Any, owners: dict[Any, list[str]]) -> str | None:
    if reason := why_irreplaceable(layer):
        return reason
    weight = layer.weight
    if others := [key for key in owners[_place(weight)] if key != f"{name}.weight".lstrip(".")]:
        return f"its weight is tied to `{others[0]}`"
    if weight.itemsize == 1 or not weight.is_floating_point():
        return f"its weight has dtype {weight.dtype}"
    if not weight.is_meta and not weight.isfinite().all():
        return "its weight holds NaN or infinity"
    return None


def why_irreplaceable(layer: Module) -> str | None:
    if type(layer) not in PLAIN_LAYERS:
        return f"it is a {type(layer).__name__}, whose own behaviour would be lost"
    if "forward" in vars(layer):
        return "its `forward` was replaced on the instance, so a new class would have no effect"
    if type(layer.weight) is not torch.nn.Parameter:
        return "its weight is not a plain parameter"
    if type(layer) is not PLAIN_LAYERS[1] and hasattr(layer, "activation"):
        return "its attribute `activation` has another meaning in our layers"
    return None


def close_fast_paths(model: Module, kind: type[Module] = Linear) -> None:
    """torch's encoder would read its layers' dense weights, and never call them."""
    for module in model.modules():
        is_encoder = isinstance(
            module, torch.nn.TransformerEncoder | torch.nn.TransformerEncoderLayer
        )
        if is_encoder and any(isinstance(inner, kind) for inner in module.modules()):
            if isinstance(module, torch.nn.TransformerEncoder):
                module.use_nested_tensor = False
            else:
                vars(module)["activation_relu_or_gelu"] = 0
