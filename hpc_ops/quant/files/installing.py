"""Puts a checkpoint's contents into a model, once all of it is known to fit."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.types import Device

from hpc_ops.quant.files.container import refusal
from hpc_ops.quant.model import close_fast_paths, why_irreplaceable
from hpc_ops.quant.module import BUFFERS, Contents, Linear, fill


def key_of(module_name: str, attribute: str) -> str:
    return f"{module_name}.{attribute}" if module_name else attribute


def dense_state(model: Module, quantized: Collection[Module]) -> dict[str, Tensor]:
    """The state dict's own tensors, less the weights of these layers under each of their names."""
    state = model.state_dict(keep_vars=True)
    for name, module in model.named_modules(remove_duplicate=False):
        if module in quantized:
            for attribute in ("weight", *BUFFERS):
                state.pop(key_of(name, attribute), None)
    return state


def derived_buffers(model: Module) -> dict[str, Tensor]:
    """Those that a state dict leaves out, such as rotary frequencies."""
    state = model.state_dict(keep_vars=True)
    return {name: buffer for name, buffer in model.named_buffers() if name not in state}


def install(
    model: Module,
    path: Path,
    layers: dict[str, Contents],
    tensors: dict[str, Tensor],
    derived: dict[str, Tensor],
    device: Device,
) -> None:
    """`device` takes what the model has on the meta device, and `derived` serves only there."""
    home = torch.device("cpu" if device is None else device)
    modules = dict(model.named_modules(remove_duplicate=False))
    targets = {_fitting_layer(path, name, modules, each): each for name, each in layers.items()}
    for name, module in modules.items():
        if isinstance(module, Linear) and module not in targets:
            raise refusal(path, f"it has no quantized tensor `{key_of(name, 'weight')}`")
    state = dense_state(model, targets)
    values = _fitting_values(path, state, tensors)
    unmade = [(state[name], value) for name, value in values.items()]
    for name, buffer in derived_buffers(model).items():
        if buffer.is_meta:
            if name not in derived:
                raise refusal(path, f"it lacks buffer `{name}`, which is on the meta device")
            unmade.append((buffer, derived[name]))

    for layer, contents in targets.items():
        _fill_layer(layer, contents, home)
    for own, value in unmade:
        if own.is_meta:
            _materialize(own, value, home)
    model.load_state_dict(values, strict=False)
    close_fast_paths(model)


def _fitting_layer(path: Path, name: str, modules: dict[str, Module], contents: Contents) -> Module:
    key, layer = key_of(name, "weight"), modules.get(name)
    if not isinstance(layer, torch.nn.Linear | Linear):
        raise refusal(path, f"the model has no linear layer for its tensor `{key}`")
    if not isinstance(layer, Linear) and (reason := why_irreplaceable(layer)):
        raise refusal(path, f"the layer for its tensor `{key}` cannot be quantized: {reason}")
    _check_shape(path, key, contents.weight.shape, layer.weight.shape)
    return layer


def _fitting_values(
    path: Path, state: dict[str, Tensor], tensors: dict[str, Tensor]
) -> dict[str, Tensor]:
    """A value for each of the model's tensors. One name serves for all that are tied to it."""
    if unknown := sorted(tensors.keys() - state.keys()):
        raise refusal(path, f"the model has no place for its tensor `{unknown[0]}`{_more(unknown)}")
    found: dict[int, Tensor] = {}
    for name, value in tensors.items():
        own = state[name]
        _check_shape(path, name, value.shape, own.shape)
        if not _holds_exactly(own, value.dtype):
            problem = f"its tensor `{name}` has dtype {value.dtype}, and the model's {own.dtype}"
            raise refusal(path, problem)
        first = found.setdefault(id(own), value)
        if first is not value and not torch.equal(first, value):
            raise refusal(path, f"its tensor `{name}` differs from one that the model ties it to")
    if missing := [name for name, own in state.items() if id(own) not in found]:
        raise refusal(path, f"it lacks the model's tensor `{missing[0]}`{_more(missing)}")
    return {name: found[id(own)] for name, own in state.items()}


def _holds_exactly(own: Tensor, dtype: torch.dtype) -> bool:
    """A float on the meta device takes the file's dtype."""
    floats = own.is_floating_point() and dtype.is_floating_point
    return own.dtype == dtype or (floats and (own.is_meta or own.itemsize > dtype.itemsize))


def _check_shape(path: Path, name: str, stored: torch.Size, own: torch.Size) -> None:
    if stored != own:
        problem = f"its tensor `{name}` has shape {list(stored)}, and the model's {list(own)}"
        raise refusal(path, problem)


def _more(names: list[str]) -> str:
    return f" and {len(names) - 1} more" if len(names) > 1 else ""


def _fill_layer(layer: Any, contents: Contents, home: torch.device) -> None:
    old, new = layer.weight, contents.weight
    is_meta = old.device.type == "meta"
    # Copies, since a mapped tensor would change with its file.
    data, scale, zero_point, order = (
        None if part is None else part.to(home if is_meta else old.device, copy=True)
        for part in (new.data, new.scale, new.zero_point, contents.input_order)
    )
    dtype = new.dtype if is_meta else old.dtype
    weight = replace(new, data=data, scale=scale, zero_point=zero_point, dtype=dtype)  # type: ignore[arg-type]
    fill(layer, contents._replace(weight=weight, input_order=order), in_place=True)


def _materialize(own: Tensor, value: Tensor, home: torch.device) -> None:
    """The object stays the same, and so stays tied."""
    made = value.to(home, copy=True)
    if isinstance(own, Parameter):
        made = Parameter(made, own.requires_grad)
    vars(made).update(vars(own))
    torch.utils.swap_tensors(own, made)
