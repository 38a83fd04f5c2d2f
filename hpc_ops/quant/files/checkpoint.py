"""A whole GPTQ or AWQ checkpoint, as model hubs have it: a folder of settings and safetensors."""

import json
import os
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.types import Device

from hpc_ops.quant.files import container
from hpc_ops.quant.files.container import refusal
from hpc_ops.quant.files.foreign import from_awq, from_gptq
from hpc_ops.quant.files.installing import derived_buffers, install
from hpc_ops.quant.module import Contents, Linear
from hpc_ops.runtime.modules import check_module

# Where the tools keep their settings, and the method that each place implies.
_SETTINGS_FILES = {"config.json": None, "quantize_config.json": "gptq", "quant_config.json": "awq"}


def load_checkpoint(
    model: Module, folder: str | os.PathLike[str], *, device: Device = None
) -> None:
    """As `load`, from the folder of a 4-bit GPTQ or AWQ checkpoint."""
    check_module("quant.load_checkpoint", model)
    folder = Path(folder)
    settings, tensors = _settings(folder), _tensors(folder)
    own = model.state_dict().keys()
    layers = {}
    for name in [key.removesuffix(".qweight") for key in tensors if key.endswith(".qweight")]:
        for part in ("qzeros", "scales"):
            if f"{name}.{part}" not in tensors:
                raise refusal(folder, f"it lacks tensor `{name}.{part}`")
        parts = (tensors.pop(f"{name}.{p}", None) for p in ("qweight", "qzeros", "scales", "g_idx"))
        try:
            layer = _imported(settings, *parts)
        except (RuntimeError, ValueError, TypeError) as error:
            raise refusal(folder, f"in the tensors of `{name}`: {error}") from None
        layers[name] = Contents(layer.weight, input_order=layer.input_order)
        # AutoGPTQ gives every layer a bias.
        if (bias := f"{name}.bias") in tensors and bias not in own and not tensors[bias].any():
            del tensors[bias]
    # Older checkpoints hold rotary frequencies, which models now work out for themselves.
    buffers = derived_buffers(model)
    extra = [k for k in tensors if k in buffers or (k.endswith(".inv_freq") and k not in own)]
    derived = {key: tensors.pop(key) for key in extra}
    install(model, folder, layers, tensors, derived, device)


def _imported(settings: dict[str, Any], *parts: Any) -> Linear:
    qweight, qzeros, scales, g_idx = parts
    size = settings.get("group_size", settings.get("q_group_size"))
    if settings["quant_method"] == "awq":
        return from_awq(qweight, qzeros, scales, group_size=size)
    packing = settings["packing"]
    if packing == "gptq" and "gptqmodel" in str(settings.get("meta")).lower():
        packing = "gptqmodel"
    return from_gptq(qweight, qzeros, scales, g_idx, checkpoint_format=packing, group_size=size)


def _settings(folder: Path) -> dict[str, Any]:
    if not folder.is_dir():
        raise refusal(folder, "it is not a folder")
    settings: dict[str, Any] = {}
    for name, method in _SETTINGS_FILES.items():
        found: Any = _json_object(folder / name)
        found = found.get("quantization_config") if method is None else found
        if found and isinstance(found, dict):
            settings = {"quant_method": method} | found | settings
    if not settings:
        raise refusal(folder, f"none of {', '.join(_SETTINGS_FILES)} says how it is quantized")
    method, bits = (
        str(settings["quant_method"]).lower(),
        settings.get("bits", settings.get("w_bit")),
    )
    if method not in ("gptq", "awq") or bits != 4:
        raise refusal(
            folder, f"expected `quant_method` gptq or awq and `bits` 4, got {method!r} and {bits!r}"
        )
    if method == "awq":
        packing, known = settings.get("version", "gemm"), ["gemm"]
    else:
        packing = settings.get("checkpoint_format") or settings.get("format") or "gptq"
        known = ["gptq", "gptq_v2"]
    if str(packing).lower() not in known:
        raise refusal(folder, f"expected the packing {' or '.join(known)}, got {packing}")
    return settings | {"quant_method": method, "packing": str(packing).lower()}


def _json_object(path: Path) -> dict[str, Any]:
    """An absent file is an empty one."""
    try:
        found = json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise refusal(path, f"it is not JSON ({error})") from None
    if not isinstance(found, dict):
        raise refusal(path, f"expected a JSON object, got {type(found).__name__}")
    return found


def _tensors(folder: Path) -> dict[str, Tensor]:
    # macOS leaves a hidden companion beside each file on a foreign disk.
    shards = sorted(folder.glob("[!.]*.safetensors"))
    if not shards:
        raise refusal(folder, "it has no .safetensors file")
    tensors: dict[str, Tensor] = {}
    for shard in shards:
        found, _ = container.read(shard)
        if twice := sorted(found.keys() & tensors.keys()):
            raise refusal(shard, f"its tensor `{twice[0]}` is in another file of the folder too")
        tensors |= found
    return tensors
