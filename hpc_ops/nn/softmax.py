"""Softmax and the cross-entropy loss as modules."""

import torch
from torch import Tensor

from hpc_ops.probability import cross_entropy, log_softmax, softmax

__all__ = ["CrossEntropyLoss", "LogSoftmax", "Softmax"]


class Softmax(torch.nn.Softmax):
    """`torch.nn.Softmax` on `hpc_ops.softmax`."""

    def forward(self, input: Tensor) -> Tensor:
        return softmax(input, self.dim, _stacklevel=5)


class LogSoftmax(torch.nn.LogSoftmax):
    """`torch.nn.LogSoftmax` on `hpc_ops.log_softmax`."""

    def forward(self, input: Tensor) -> Tensor:
        return log_softmax(input, self.dim, _stacklevel=5)


class CrossEntropyLoss(torch.nn.CrossEntropyLoss):
    """`torch.nn.CrossEntropyLoss` on `hpc_ops.cross_entropy`."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )
