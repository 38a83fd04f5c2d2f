"""Builds the contract cases of convolutions."""

from functools import partial

import torch
import torch.nn.functional as F

import hpc_ops
from tests.contract import Call, Case
from tests.gemm.cases import ACTIVATIONS, BF16

# For a case that differs from another only in which kernels and values it reaches.
VALUES_ONLY = ("layouts", "memory", "opcheck", "autocast", "graph", "stream", "determinism")


def _formula(convolve, x, weight, bias=None, *, activation=None, residual=None, **window):
    if window.get("padding") == "causal":
        span = window.get("dilation", 1) * (weight.shape[-1] - 1)
        x, window = F.pad(x, (span, 0)), window | {"padding": 0}
    out = convolve(x, weight, bias, **window)
    out = out if residual is None else out + residual
    return out if activation is None else ACTIVATIONS[activation](out)


FORMULAS = {1: partial(_formula, F.conv1d), 2: partial(_formula, F.conv2d)}


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def layer(make, shape, filters, kernel, *, last=True, bias=True, residual=False, **options):
    """`shape` is the input's. `last` puts it and the weight in channels_last."""
    dims = len(shape) - 2
    kernel = (kernel,) * dims if isinstance(kernel, int) else kernel
    weight = make(filters, shape[1] // options.get("groups", 1), *kernel)
    x, weight = make(*shape), weight / weight[0].numel() ** 0.5
    if last:
        x, weight = channels_last(x), channels_last(weight) if dims == 2 else weight
    if residual:
        with torch.no_grad():
            size = FORMULAS[dims](x.to("meta"), weight.to("meta"), **options).shape
        options["residual"] = channels_last(make(*size)) if last else make(*size)
    return Call(x, weight, make(filters) if bias else None, **options)


def case(name, shape, filters, kernel, *, dtypes=BF16, full=False, large=False, **options):
    """Every plan of the forward pass is checked, each with its algorithm's plans for backward."""
    dims = len(shape) - 2
    return Case(
        f"conv{dims}d_{name}",
        partial(layer, shape=shape, filters=filters, kernel=kernel, **options),
        hpc_ops.conv2d if dims == 2 else hpc_ops.conv1d,
        FORMULAS[dims],
        dtypes=dtypes,
        large=large,
        skip=() if full else VALUES_ONLY,
        # Torch has no causal padding to agree with.
        same_strides=options.get("padding") != "causal",
    )
