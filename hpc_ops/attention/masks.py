"""A mask as the kernels take it, with a summary of its blocks that lets them skip hidden ones."""

import math
from typing import Any

import torch
from torch import Tensor

from hpc_ops.attention.problem import Size
from hpc_ops.runtime.layout import PACK_BYTES, ceil_div, round_up
from hpc_ops.runtime.library import launch

# In the order of `MaskKind` in csrc/attention/params.h.
_KINDS = {None: 0, torch.bool: 1, torch.bfloat16: 2, torch.float16: 3, torch.float32: 4}
_BLOCK = 64
# Reading a 16-bit value takes about as long as computing one score, and a bias seldom hides any.
_SURVEY_USES = 16
# Fewer are computed in the time of a launch or two.
_SURVEY_SCORES = 2**21
NO_PLANES = None, 0, 0, 0
NO_MASK = NO_PLANES, NO_PLANES, 0


def planes(tensor: Tensor) -> tuple[Tensor, int, int, int]:
    """Fills a `Planes`: a dimension that broadcasts has the stride zero."""
    shape, strides = tensor.shape, tensor.stride()
    batch, heads = strides[0] * (shape[0] > 1), strides[1] * (shape[1] > 1)
    return tensor, batch, heads, strides[2] * (shape[2] > 1)


def prepared(device: int, mask: Tensor, size: Size) -> tuple[Any, ...]:
    """Fills a `Mask`, after one pass that finds its blocks' states, where that is likely to pay."""
    if 0 in (strides := mask.stride()[:3]):
        mask = mask[tuple(slice(None) if stride else slice(1) for stride in strides)]
    *shape, width = mask.shape
    bits = math.gcd(*planes(mask)[1:]) * mask.itemsize | mask.data_ptr()
    if width != size.keys or mask.stride(3) != 1 or bits % PACK_BYTES:
        padded = mask.new_empty(*shape, round_up(size.keys, PACK_BYTES))
        mask = padded[..., : size.keys].copy_(mask)
    rows = size.batch * size.heads * size.queries
    is_seldom_used = mask.dtype != torch.bool and rows < _SURVEY_USES * math.prod(shape)
    if is_seldom_used or rows * size.keys < _SURVEY_SCORES:
        return planes(mask), NO_PLANES, _KINDS[mask.dtype]
    blocks = ceil_div(shape[2], _BLOCK), ceil_div(size.keys, _BLOCK)
    states = mask.new_empty(size=(*shape[:2], *blocks), dtype=torch.uint8)
    fields = planes(mask), planes(states), _KINDS[mask.dtype]
    launch("attention_mask_states", device, fields, *shape, size.keys)
    return fields
