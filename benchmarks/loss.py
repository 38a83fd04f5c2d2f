"""The last layer of a language model with its loss."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import hpc_ops
from benchmarks.runner.case import DTYPES, PASSES, Args, Case, liger
from hpc_ops.loss.problem import soft_capped
from hpc_ops.profiling.accuracy import assert_accurate, upcast

_CHECKED_ROWS = 1024


def _formula(
    x: Tensor, weight: Tensor, target: Tensor, softcap: float | None = None, **options: Any
) -> Tensor:
    return F.cross_entropy(soft_capped(F.linear(x, weight), softcap), target, **options)


def _check_in_slices(results: list[Tensor], args: Args) -> None:
    """The usual rule for a plain mean loss, whose fp64 logits would not fit on the card at once."""
    x, weight, target, (upstream,) = args
    wide_x, wide_weight, exact = (
        upcast(x),
        upcast(weight),
        upstream.new_zeros((), dtype=torch.float64),
    )
    for start in range(0, len(x), _CHECKED_ROWS):
        rows = slice(start, start + _CHECKED_ROWS)
        share = _formula(wide_x[rows], wide_weight, target[rows], reduction="sum") / len(x)
        share.backward(upstream.double())
        exact += share.detach()
    stock = _formula(x, weight, target)
    stock_gradients = torch.autograd.grad(stock, (x, weight), upstream)
    assert_accurate(results, [stock, *stock_gradients], [exact, wide_x.grad, wide_weight.grad])


def head(
    tokens: int,
    classes: int,
    hidden: int,
    target: float | None = None,
    dtype: str = "bf16",
    backward: bool = True,
    frozen: bool = False,
    **options: Any,
) -> Case:
    def inputs() -> Args:
        x = torch.randn(tokens, hidden, dtype=DTYPES[dtype], requires_grad=backward)
        weight = torch.randn(classes, hidden, dtype=x.dtype) * hidden**-0.5
        return x, weight.requires_grad_(backward and not frozen), torch.randint(classes, (tokens,))

    notes = ["frozen"] * frozen + [f"{name}={value}" for name, value in options.items()]
    peers = liger("fused_linear_cross_entropy", "LigerFusedLinearCrossEntropyFunction")
    sizes = f"M{tokens} V{classes} K{hidden}"
    return Case(
        " ".join(["linear_cross_entropy", PASSES[backward], dtype, sizes, *notes]),
        inputs,
        partial(hpc_ops.linear_cross_entropy, **options),
        partial(_formula, **options),
        {} if options else {name: partial(_first, peer) for name, peer in peers.items()},
        target,
        backward,
        flops=2 * tokens * classes * hidden * (1 + backward * (2 - frozen)),
        check=None if notes or not backward else _check_in_slices,
    )


def _first(function: Any, *args: Tensor) -> Tensor:
    return function(*args)[0].to(args[0].dtype)


CASES = [head(8192, 128256, 4096, target=1)]

UNTUNED = [
    head(256, 32000, 1024),
    head(8192, 50257, 768),
    head(16384, 32000, 2048),
    head(4096, 32000, 4096, dtype="fp16"),
    head(4096, 32000, 4096, frozen=True),
    head(4096, 32000, 4096, backward=False),
    head(4096, 32000, 4096, reduction="none"),
    head(4096, 32000, 4096, softcap=30.0, label_smoothing=0.1),
]
