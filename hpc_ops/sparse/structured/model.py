"""Makes a whole model sparse, in place."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch.nn import Module

from hpc_ops.quant.model import close_fast_paths, owners_of, why_kept_dense
from hpc_ops.runtime.errors import check_choice
from hpc_ops.runtime.modules import Selector, check_module, selected
from hpc_ops.sparse.structured.functions import METHODS, is_pruned
from hpc_ops.sparse.structured.layout import GROUPS
from hpc_ops.sparse.structured.module import Linear, compressed, fill

_NAME = "sparse.sparsify_model"


class SparsityReport(NamedTuple):
    # Names are as in `named_modules()`: the model itself is "".
    layers: tuple[str, ...]
    # The linear layers that were left as they were, and why.
    skipped: dict[str, str]


def sparsify_model(
    model: Module,
    pattern: str = "2:4",
    *,
    method: str | None = "rows",
    skip: Selector | Iterable[Selector] = (),
) -> SparsityReport:
    """Turns each linear layer into a `sparse.Linear`, in place, and lets go of its dense weight.

    Pruning changes what the model computes, so train it afterwards, with a new optimizer. A layer
    whose weight is tied to another module's is left alone.

    Args:
        model: the model, or a single layer.
        pattern: as for `prune`.
        method: as for `prune`, or None to take only the layers that are pruned already.
        skip: module names, as in `named_modules()`, or classes to leave alone with all they hold.
    """
    check_module(_NAME, model)
    check_choice(_NAME, "pattern", pattern, tuple(GROUPS))
    check_choice(_NAME, "method", method, (*METHODS, None))
    spared, owners = selected(_NAME, model, skip), owners_of(model)
    layers, left = [], {}
    for name, layer in list(model.named_modules()):
        if isinstance(layer, Linear):
            left[name] = "it is already sparse"
        elif not isinstance(layer, torch.nn.Linear):
            continue
        elif layer in spared:
            left[name] = "it is covered by `skip`"
        elif reason := why_kept_dense(name, layer, owners):
            left[name] = reason
        elif method is None and not layer.weight.is_meta and not is_pruned(layer.weight, pattern):
            left[name] = f"its weight is not {pattern} sparse"
        else:
            fill(layer, compressed(layer, pattern, method), layer.weight.requires_grad)
            layers.append(name)
    close_fast_paths(model, Linear)
    return SparsityReport(tuple(layers), left)
