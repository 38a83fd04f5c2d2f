"""Dropout."""

import torch
from torch import Tensor

from hpc_ops.elementwise import dropout

__all__ = ["Dropout"]


class Dropout(torch.nn.Dropout):
    """`torch.nn.Dropout`. It keeps no mask for backward, and draws other masks than torch's."""

    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p, self.training, self.inplace)
