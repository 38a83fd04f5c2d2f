"""Lists of products, against a loop of torch.mm."""

import random
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

import hpc_ops
from benchmarks.runner.case import PASSES, Case, randn

Sizes = Sequence[tuple[int, ...]]


def drawn(count: int, low: int, high: int, multiple: int = 1) -> Sizes:
    draw = random.Random(count)
    return [tuple(draw.randrange(low, high + 1, multiple) for _ in range(3)) for _ in range(count)]


def _loop(list_of_a: Sequence[Tensor], list_of_b: Sequence[Tensor]) -> list[Tensor]:
    return [torch.mm(a, b) for a, b in zip(list_of_a, list_of_b, strict=True)]


def _of_pairs(function: Callable[..., list[Tensor]]) -> Callable[..., tuple[Tensor, ...]]:
    return lambda *factors: tuple(function(factors[::2], factors[1::2]))


def products(
    name: str,
    sizes: Sizes,
    dtype: str = "bf16",
    backward: bool = False,
    interface: Literal["eager", "graph"] = "graph",
) -> Case:
    shapes = [shape for m, n, k in sizes for shape in ((m, k), (k, n))]
    return Case(
        f"foreach_mm {PASSES[backward]} {dtype} {len(sizes)} of {name}, {interface}",
        randn(dtype, *shapes, grad=backward),
        _of_pairs(hpc_ops.foreach_mm),
        _of_pairs(_loop),
        backward=backward,
        flops=sum(2 * m * n * k for m, n, k in sizes) * (3 if backward else 1),
        clock="wall" if interface == "eager" else "device",
        interface=interface,
    )


CASES = [
    products("sides 1 to 128", drawn(32, 1, 128)),
    products("sides 1 to 128", drawn(32, 1, 128), interface="eager"),
    products("sides 128 to 1024, aligned", drawn(16, 128, 1024, 8)),
    products("sides 128 to 1024, aligned", drawn(16, 128, 1024, 8), backward=True),
    products("2048^3", [(2048, 2048, 2048)] * 4),
]

UNTUNED = [
    products("sides 64 to 640", drawn(12, 64, 640), "fp16"),
    products("sides 16 to 384", drawn(24, 16, 384), "fp32"),
    products("sides 8 to 256, aligned", drawn(20, 8, 256, 8), backward=True, interface="eager"),
    products("M4 N3072 K1024", [(4, 3072, 1024)] * 6),
]
