"""Elementwise functions, dropout and the transpose."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import hpc_ops
from benchmarks.runner.case import PASSES, Args, Case, Function, liger, randn

Shape = tuple[int, ...]

LARGE = (16384, 8192)
MEDIUM = (8192, 8192)
DROPPED = 0.1
_STOCK: dict[str, Function] = {
    "relu": F.relu,
    "sigmoid": torch.sigmoid,
    "gelu": F.gelu,
    "silu": F.silu,
    "add": torch.add,
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "geglu": lambda gate, up: F.gelu(gate) * up,
}
_PEERS = {"swiglu": liger("swiglu", "LigerSiLUMulFunction")}


def _sizes(*shapes: Shape) -> str:
    return " and ".join("x".join(map(str, shape)) for shape in shapes)


def mapped(
    op: str,
    *shapes: Shape,
    dtype: str = "bf16",
    backward: bool = False,
    target: float | None = None,
) -> Case:
    return Case(
        f"{op} {PASSES[backward]} {dtype} {_sizes(*dict.fromkeys(shapes))}",
        randn(dtype, *shapes, grad=backward),
        getattr(hpc_ops, op),
        _STOCK[op],
        # Liger's backward pass overwrites its inputs.
        {} if backward else _PEERS.get(op, {}),
        target=target,
        backward=backward,
    )


def viewed(case: Case, layout: str, view: Callable[..., Args]) -> Case:
    return replace(
        case, name=f"{case.name} {layout}", inputs=lambda: view(*case.inputs()), peers={}
    )


def step(case: Case, algorithm: str) -> Case:
    ours = partial(case.ours, algorithm=algorithm)
    return replace(case, name=f"{case.name} {algorithm}", ours=ours, target=None)


def _check_dropout(results: list[Tensor], args: Args) -> None:
    x, kept = args[0].detach(), results[0] != 0
    # A zero among the inputs hides its mask.
    sources = [x, *(upstream[0] for upstream in args[1:])]
    for result, source in zip(results, sources, strict=True):
        expected = (source.float() * kept / (1 - DROPPED)).to(x.dtype)
        torch.testing.assert_close(result * (x != 0), expected)
    share = 1 - kept.sum().item() / x.count_nonzero().item()
    if abs(share - DROPPED) > 5 * math.sqrt(DROPPED / x.numel()):
        raise AssertionError(f"expected a share of {DROPPED} to be dropped, got {share}")


def dropout(
    shape: Shape, dtype: str = "bf16", backward: bool = False, target: float | None = None
) -> Case:
    itemsize = 4 if dtype == "fp32" else 2
    return Case(
        f"dropout {PASSES[backward]} {dtype} {_sizes(shape)}",
        randn(dtype, shape, grad=backward),
        partial(hpc_ops.dropout, p=DROPPED),
        partial(F.dropout, p=DROPPED),
        target=target,
        backward=backward,
        nbytes=(4 if backward else 2) * math.prod(shape) * itemsize,
        check=_check_dropout,
    )


def transpose(
    shape: Shape, dims: Shape = (-2, -1), dtype: str = "bf16", target: float | None = None
) -> Case:
    return Case(
        f"transpose {dtype} {_sizes(shape)}" + ("" if dims == (-2, -1) else f" dims {dims}"),
        randn(dtype, shape),
        lambda x, **options: hpc_ops.transpose_copy(x, *dims, **options),
        lambda x: x.transpose(*dims).contiguous(),
        target=target,
    )


def cast(source: str, target: torch.dtype) -> Case:
    def check(results: list[Tensor], args: Args) -> None:
        torch.testing.assert_close(results[0], args[0].to(target), rtol=0, atol=0)

    ours, stock = partial(hpc_ops.cast, dtype=target), lambda x: x.to(target)
    name = f"cast {source} to {str(target).removeprefix('torch.')} {_sizes(MEDIUM)}"
    return Case(name, randn(source, MEDIUM), ours, stock, check=check)


_RELU, _TRANSPOSE = mapped("relu", LARGE, target=1), transpose(LARGE, target=1.15)

CASES = [
    _RELU,
    mapped("gelu", LARGE, target=1.03),
    dropout(LARGE, target=1.4),
    _TRANSPOSE,
    *(step(_RELU, algorithm) for algorithm in ("naive", "vectorized", "grid_stride")),
    *(step(_TRANSPOSE, algorithm) for algorithm in ("naive", "shared", "padded")),
]

UNTUNED = [
    *(
        case
        for backward in PASSES
        for case in (
            mapped("sigmoid", MEDIUM, backward=backward),
            mapped("silu", MEDIUM, dtype="fp32", backward=backward),
            mapped("gelu", MEDIUM, dtype="fp16", backward=backward),
            mapped("gelu", (512, 3072), backward=backward),
            mapped("swiglu", (4096, 14336), (4096, 14336), backward=backward),
            Case(
                f"swiglu {PASSES[backward]} bf16 {_sizes(MEDIUM)} joined",
                randn("bf16", MEDIUM, grad=backward),
                hpc_ops.swiglu,
                lambda x: _STOCK["swiglu"](*x.chunk(2, -1)),
                backward=backward,
            ),
            mapped("geglu", MEDIUM, MEDIUM, backward=backward),
            dropout((2048, 768), backward=backward),
            dropout(MEDIUM, "fp32", backward),
        )
    ),
    mapped("add", MEDIUM, MEDIUM),
    mapped("add", (2048, 50257), (50257,)),
    mapped("add", (512, 2048, 7, 7), (2048, 1, 1)),
    viewed(mapped("add", MEDIUM, MEDIUM), "one transposed", lambda x, y: (x, y.T)),
    viewed(mapped("relu", MEDIUM), "unaligned rows", lambda x: (x[:, 1:],)),
    Case(
        f"axpby bf16 {_sizes(MEDIUM)}",
        randn("bf16", MEDIUM, MEDIUM),
        lambda x, y: hpc_ops.axpby(0.9, x, 0.1, y),
        lambda x, y: 0.9 * x + 0.1 * y,
    ),
    cast("bf16", torch.float32),
    cast("fp32", torch.bfloat16),
    Case(
        f"fill_ bf16 {_sizes(LARGE)}",
        randn("bf16", LARGE),
        lambda x: hpc_ops.fill_(x, 1.5),
        lambda x: x.fill_(1.5),
        nbytes=2 * math.prod(LARGE),
        check=lambda results, _: torch.testing.assert_close(results[0].unique().tolist(), [1.5]),
    ),
    transpose(MEDIUM, dtype="fp32"),
    transpose((8191, 8193)),
    transpose((512, 768)),
    transpose((512, 2048, 49)),
    transpose((512, 3, 50176)),
    transpose((512, 50176, 3)),
    transpose((4096, 4096, 3), (0, 2)),
    transpose((65536, 32, 32)),
    transpose((8, 2048, 32, 128), (1, 2)),
]
