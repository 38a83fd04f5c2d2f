"""Softmax, log_softmax and cross_entropy."""

from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import hpc_ops
from benchmarks.runner.case import DTYPES, PASSES, Args, Case, randn
from hpc_ops.profiling.accuracy import assert_accurate, upcast


def _named(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def softmax(
    shape: tuple[int, ...],
    target: float | None = None,
    dtype: str = "bf16",
    backward: bool = False,
    dim: int = -1,
    op: str = "softmax",
) -> Case:
    return Case(
        f"{op} {PASSES[backward]} {dtype} {_named(shape)}" + (f" dim {dim}" if dim != -1 else ""),
        randn(dtype, shape, grad=backward),
        partial(getattr(hpc_ops, op), dim=dim),
        partial(getattr(F, op), dim=dim),
        target=target,
        backward=backward,
    )


def cross_entropy(
    shape: tuple[int, ...],
    target: float | None = None,
    dtype: str = "bf16",
    backward: bool = True,
    soft: bool = False,
    **options: Any,
) -> Case:
    def inputs() -> Args:
        (logits,) = randn(dtype, shape, grad=backward)()
        if soft:
            return logits, torch.randn_like(logits).softmax(1)
        return logits, torch.randint(shape[1], (shape[0], *shape[2:]))

    notes = ["probabilities"] * soft + [f"{key}={value}" for key, value in options.items()]
    # Each pass reads the inputs, and backward writes the gradient.
    tensors = (1 + soft) * (1 + backward) + backward
    return Case(
        " ".join(["cross_entropy", PASSES[backward], dtype, _named(shape), *notes]),
        inputs,
        partial(hpc_ops.cross_entropy, **options),
        partial(F.cross_entropy, **options),
        target=target,
        backward=backward,
        nbytes=tensors * prod(shape) * DTYPES[dtype].itemsize,
    )


def _check_in_slices(results: list[Tensor], args: Args) -> None:
    """The usual rule for a plain mean loss, whose fp64 copies would not fit on the card at once."""
    (loss, gradient), (logits, labels, (upstream,)) = results, args
    slices = 8

    def stock(x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        share = F.cross_entropy(x, target) / slices
        return share.detach(), torch.autograd.grad(share, x, upstream.to(x.dtype))[0]

    exact_shares = []
    for x, target, ours in zip(*(t.chunk(slices) for t in (logits, labels, gradient)), strict=True):
        share, exact = stock(upcast(x), target)
        assert_accurate(ours, stock(x, target)[1], exact, "gradient")
        exact_shares.append(share)
    exact_loss = torch.stack(exact_shares).sum()
    assert_accurate(loss, F.cross_entropy(logits.detach(), labels), exact_loss, "loss")


CASES = [
    softmax((524288, 128), 1),
    softmax((16384, 4096), 1.7),
    softmax((1024, 131072), 1.65),
    softmax((8, 131072), 2.5),
    softmax((2048, 50257), 1.4),
    replace(cross_entropy((8192, 128256), 1.3), check=_check_in_slices),
]

_WIDTHS = (64, 65, 197, 768, 1001, 2048, 8191, 32768, 100003, 262144, 1 << 20)
_UNTUNED_ROWS = [*(((1 << 26) // width, width) for width in _WIDTHS), (512, 768), (1, 1 << 20)]

UNTUNED = [
    case
    for backward in PASSES
    for case in (
        *(softmax(shape, backward=backward) for shape in _UNTUNED_ROWS),
        softmax((16384, 4096), dtype="fp16", backward=backward),
        softmax((8192, 4096), dtype="fp32", backward=backward),
        softmax((2048, 32000), backward=backward, op="log_softmax"),
        softmax((16, 21, 512, 512), backward=backward, dim=1),
        softmax((8192, 8192), backward=backward, dim=0),
        cross_entropy((256, 1000), backward=backward),
        cross_entropy((2048, 50257), backward=backward),
        cross_entropy((2048, 32000), dtype="fp32", backward=backward),
        cross_entropy((4096, 32000), backward=backward, label_smoothing=0.1),
        cross_entropy((65536, 1000), backward=backward, soft=True),
        cross_entropy((16, 21, 512, 512), backward=backward),
    )
]
