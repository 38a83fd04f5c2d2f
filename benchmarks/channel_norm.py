"""BatchNorm and GroupNorm."""

from collections.abc import Callable
from functools import partial
from math import prod

import torch
from torch import Tensor

import hpc_ops
from benchmarks.runner.case import DTYPES, PASSES, Args, Case
from hpc_ops.channel_norm import reference


def norm(
    shape: tuple[int, ...],
    layout: str,
    *,
    groups: int | None = None,
    dtype: str = "bf16",
    activation: str | None = None,
    residual: bool = False,
    training: bool = True,
    backward: bool = True,
    target: float | None = None,
) -> Case:
    """GroupNorm if `groups` is given, and otherwise BatchNorm. `layout` is "nchw" or "nhwc"."""
    op = "batch_norm" if groups is None else "group_norm"

    def inputs() -> Args:
        order = torch.channels_last if layout == "nhwc" else torch.contiguous_format
        x, *added = (
            torch.randn(shape, dtype=DTYPES[dtype]).to(memory_format=order).requires_grad_(backward)
            for _ in range(1 + residual)
        )
        # Mixed precision keeps BatchNorm's vectors in fp32. Stock GroupNorm takes only its input's.
        vector = partial(torch.rand, shape[1], dtype=x.dtype if groups else torch.float32)
        running = () if groups else (vector(), vector() + 0.5)
        return x, vector(requires_grad=backward), vector(requires_grad=backward), *running, *added

    def call(function: Callable[..., Tensor], x: Tensor, *rest: Tensor) -> Tensor:
        args = (groups, *rest[:2]) if groups else (*rest[2:4], *rest[:2], training)
        return function(x, *args, residual=rest[-1] if residual else None, activation=activation)

    name = "+".join(
        filter(None, (op if training else f"{op} eval", "add" if residual else None, activation))
    )
    grouping = f" in {groups} groups" if groups not in (None, 32) else ""
    tensors = 2 + residual + backward * (3 + 2 * bool(residual and activation))
    return Case(
        f"{name} {PASSES[backward]} {dtype} {layout} {shape}{grouping}",
        inputs,
        partial(call, getattr(hpc_ops, op)),
        partial(call, getattr(reference, op)),
        target=target,
        backward=backward,
        # In a network the gradient has the input's format, which stock GroupNorm's result may lack.
        upstream=lambda args: [torch.randn_like(args[0])],
        nbytes=tensors * prod(shape) * DTYPES[dtype].itemsize,
    )


CASES = [
    norm((128, 256, 56, 56), "nhwc", activation="relu", target=1.3),
    norm((16, 320, 64, 64), "nhwc", groups=32, activation="silu", target=5),
]

UNTUNED = [
    *(
        case
        for layout in ("nchw", "nhwc")
        for case in (
            norm((48, 96, 112, 112), layout, dtype="fp16"),
            norm((96, 384, 28, 28), layout, activation="relu", residual=True),
            norm((192, 768, 7, 7), layout, dtype="fp32"),
            norm((16, 72, 19, 19), layout, dtype="fp32"),
            norm((32, 192, 40, 40), layout, activation="silu", training=False, backward=False),
            norm((4, 640, 48, 48), layout, groups=32, dtype="fp16", activation="silu"),
            norm((2, 256, 256, 256), layout, groups=32, activation="silu", backward=False),
            norm((128, 192, 15, 15), layout, groups=4, dtype="fp32"),
        )
    ),
    norm((8192, 768), "nchw", dtype="fp32"),
]
