"""BatchNorm and GroupNorm, which can also add a residual and apply an activation."""

import inspect
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from hpc_ops.channel_norm import batch_norm, group_norm
from hpc_ops.runtime.activations import activation_named

__all__ = ["BatchNorm1d", "BatchNorm2d", "GroupNorm"]


class _Activated(torch.nn.Module):
    """Adds the keyword `activation` to the arguments of the torch module that follows it."""

    # `convert` changes a module's class without running __init__.
    activation: str | None = None

    def __init__(self, *args: Any, activation: str | None = None, **kwargs: Any) -> None:
        activation_named(f"nn.{type(self).__name__}", activation)
        super().__init__(*args, **kwargs)
        self.activation = activation

    def extra_repr(self) -> str:
        fused = f", activation={self.activation!r}" if self.activation else ""
        return super().extra_repr() + fused


_Norm = TypeVar("_Norm", bound=type[_Activated])


def _with_torchs_signature(kind: _Norm) -> _Norm:
    """Shows `help` and `inspect` the arguments by name, which differ between versions of torch."""

    def constructor(self: _Activated, *args: Any, **kwargs: Any) -> None:
        _Activated.__init__(self, *args, **kwargs)

    stock = inspect.signature(getattr(torch.nn, kind.__name__).__init__)
    added = inspect.signature(_Activated.__init__).parameters["activation"]
    parameters = [*stock.parameters.values(), added]
    constructor.__signature__ = stock.replace(parameters=parameters)  # type: ignore[attr-defined]
    kind.__init__ = constructor  # type: ignore[method-assign]
    return kind


class _FusedBatchNorm(_Activated, _BatchNorm):
    def forward(self, input: Tensor, *, residual: Tensor | None = None) -> Tensor:
        self._check_input_dim(input)
        mean, var, momentum = self.running_mean, self.running_var, self.momentum
        if self.training and not self.track_running_stats:
            mean = var = None
        elif self.training and (batches := self.num_batches_tracked) is not None:
            batches.add_(1)
            if momentum is None:  # a plain average of all batches so far
                momentum = 1.0 / float(batches)
        measures = self.training or (mean is None and var is None)
        args = mean, var, self.weight, self.bias, measures, momentum or 0.0, self.eps
        if self.activation is None and residual is None:  # routing is quicker without keywords
            return batch_norm(input, *args)
        return batch_norm(input, *args, residual=residual, activation=self.activation)


@_with_torchs_signature
class BatchNorm1d(_FusedBatchNorm, torch.nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d`, computing `activation(norm(input) + residual)`."""


@_with_torchs_signature
class BatchNorm2d(_FusedBatchNorm, torch.nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d`, computing `activation(norm(input) + residual)`."""


@_with_torchs_signature
class GroupNorm(_Activated, torch.nn.GroupNorm):
    """`torch.nn.GroupNorm`, computing `activation(norm(input) + residual)`."""

    def forward(self, input: Tensor, *, residual: Tensor | None = None) -> Tensor:
        args = self.num_groups, self.weight, self.bias, self.eps
        if self.activation is None and residual is None:
            return group_norm(input, *args)
        return group_norm(input, *args, residual=residual, activation=self.activation)
