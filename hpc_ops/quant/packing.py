"""The order of INT4 codes in memory, which is the one that the tensor cores' fragments want.

Each run of 32 along a row is four 32-bit words. Its element 8j + 2t + h is nibble j + 4h of word t.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from hpc_ops.quant.formats import INT4, RUN


def pack_int4(codes: Tensor) -> Tensor:
    """From whole numbers in [0, 15]."""
    filled = F.pad(codes.to(torch.uint8), (0, -codes.shape[-1] % RUN), value=INT4.middle)
    runs = filled.unflatten(-1, (filled.shape[-1] // RUN, 4, 4, 2))
    return to_bytes(runs.movedim(-3, -1).flatten(-4))


def unpack_int4(data: Tensor, columns: int) -> Tensor:
    runs = to_nibbles(data).unflatten(-1, (data.shape[-1] * 2 // RUN, 4, 2, 4))
    return runs.movedim(-1, -3).flatten(-4)[..., :columns]


def to_bytes(nibbles: Tensor) -> Tensor:
    """Pairs of neighbours, the first in the low half."""
    return nibbles[..., ::2] | nibbles[..., 1::2] << 4


def to_nibbles(data: Tensor) -> Tensor:
    return torch.stack((data & 15, data >> 4), -1).flatten(-2)
