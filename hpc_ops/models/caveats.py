"""The known cases in which a converted module's work would not reach the kernels."""

from itertools import chain

import torch
from torch.nn import Module

from hpc_ops.runtime import routing

_FAST_PATH = (
    "TransformerEncoderLayer's fast path can bypass it in eval mode without gradients; "
    "torch.backends.mha.set_fastpath_enabled(False) turns that off"
)


def never_called(model: Module) -> set[Module]:
    """The modules that only hold weights for their parent."""
    return {m.out_proj for m in model.modules() if isinstance(m, torch.nn.MultiheadAttention)}


def sometimes_bypassed(model: Module) -> dict[Module, str]:
    """The modules that their parent does not always call, and when."""
    return {
        child: _FAST_PATH
        for layer in model.modules()
        if isinstance(layer, torch.nn.TransformerEncoderLayer) and _has_fast_path(layer)
        for child in layer.children()
    }


def _has_fast_path(layer: torch.nn.TransformerEncoderLayer) -> bool:
    batch_first = getattr(layer.self_attn, "batch_first", False)
    enabled = torch.backends.mha.get_fastpath_enabled()
    return bool(enabled and batch_first and layer.activation_relu_or_gelu)


def tensor_caveat(module: Module) -> str | None:
    """Why the module's own tensors, as they are now, would send its calls to stock torch."""
    own = chain(module.parameters(recurse=False), module.buffers(recurse=False))
    tensors = [tensor for tensor in own if tensor.is_floating_point() or tensor.is_complex()]
    if not tensors:
        return None
    reason = routing.obstacle(tensors)
    if reason is None and tensors[0].dtype not in routing.FLOAT_DTYPES:
        reason = f"there is no kernel for {tensors[0].dtype}"
    return reason and f"as it is now, stock PyTorch does its work, because {reason}"
