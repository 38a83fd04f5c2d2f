"""Moves an existing model onto hpc_ops's modules."""

from collections.abc import Iterable

import torch
from torch.nn import Module

from hpc_ops import nn
from hpc_ops.models import caveats
from hpc_ops.models.report import ConversionReport, Outcome
from hpc_ops.runtime.modules import Selector, change_class, check_module, selected

_CONTAINERS = (
    torch.nn.Sequential,
    torch.nn.ModuleList,
    torch.nn.ModuleDict,
    torch.nn.ParameterList,
    torch.nn.ParameterDict,
)


def convert(
    model: Module,
    *,
    skip: Selector | Iterable[Selector] = (),
    dropout: bool = False,
    verbose: bool = True,
) -> ConversionReport:
    """Changes, in place, each torch.nn module that has a counterpart in hpc_ops.nn into that class.

    Nothing else changes: parameters, buffers, hooks and state-dict keys are the same objects, and
    results differ by rounding alone. A subclass of a torch.nn module is left as it is.

    Args:
        model: the model, or a single module.
        skip: module names, as in `named_modules()`, or classes to leave alone with all they hold.
        dropout: also replace Dropout, and MultiheadAttention that has dropout. They then draw
            other masks from the same seed.
        verbose: print the report, besides returning it.
    """
    check_module("convert", model)
    ours = counterparts()
    spared = selected("convert", model, skip)
    never_called = caveats.never_called(model)
    bypassed = caveats.sometimes_bypassed(model)

    def reason_to_leave(module: Module) -> str | None:
        if module in spared:
            return "it is covered by `skip`"
        if module in never_called:
            return "MultiheadAttention reads its weights and never calls it"
        return _why_irreplaceable(module, ours, dropout)

    outcomes, chosen = [], []
    for name, module in model.named_modules():
        if isinstance(module, tuple(ours)) or _computes(module):
            reason = reason_to_leave(module)
            note = reason or _joined(bypassed.get(module), caveats.tensor_caveat(module))
            outcomes.append(Outcome(name, type(module).__name__, reason is None, note))
            if reason is None:
                chosen.append(module)
    # Only now, so that an error above leaves the model as it was.
    for module in chosen:
        change_class(module, ours[type(module)])

    report = ConversionReport(tuple(outcomes))
    if verbose:
        print(report)
    return report


def counterparts() -> dict[type[Module], type[Module]]:
    """Each torch.nn class that has a subclass of the same name in hpc_ops.nn, and that subclass."""
    pairs = ((getattr(torch.nn, name, None), ours) for name, ours in vars(nn).items())
    return {
        stock: ours
        for stock, ours in pairs
        if isinstance(stock, type) and isinstance(ours, type) and stock in ours.__mro__[1:]
    }


def _why_irreplaceable(
    module: Module, ours: dict[type[Module], type[Module]], dropout: bool
) -> str | None:
    if isinstance(module, tuple(ours.values())):
        return "it is already an hpc_ops module"
    if isinstance(module, torch.nn.modules.lazy.LazyModuleMixin):
        return "it is lazy: run the model once, then convert it"
    if isinstance(module, torch.jit.ScriptModule):
        return "it is compiled TorchScript"
    if type(module) not in ours:
        for stock in ours:
            if isinstance(module, stock):
                return f"it is a subclass of {stock.__name__}, whose own behaviour would be lost"
        return "hpc_ops.nn has no counterpart"
    if "forward" in vars(module):
        return "its `forward` was replaced on the instance, so a new class would have no effect"
    if _draws_masks(module) and not dropout:
        return "ours draws other masks from the same seed; pass dropout=True to accept that"
    # Such as a module's own `activation`, which our class would take for its fused one.
    added = set(dir(ours[type(module)])).difference(dir(type(module)))
    if clashes := sorted(name for name in added if hasattr(module, name)):
        return f"its attribute `{clashes[0]}` has another meaning in hpc_ops's class"
    return None


def _draws_masks(module: Module) -> bool:
    is_attention = isinstance(module, torch.nn.MultiheadAttention)
    return isinstance(module, torch.nn.Dropout) or (is_attention and bool(module.dropout))


def _computes(module: Module) -> bool:
    """Whether the module is a layer, and not just a frame around other modules."""
    is_leaf = next(module.children(), None) is None
    has_weights = next(module.parameters(recurse=False), None) is not None
    return (is_leaf or has_weights) and not isinstance(module, _CONTAINERS)


def _joined(*notes: str | None) -> str | None:
    return "; ".join(filter(None, notes)) or None
