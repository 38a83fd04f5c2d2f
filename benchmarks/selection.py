"""Top-k."""

from collections.abc import Callable
from functools import partial
from math import inf

import torch
from torch import Tensor

import hpc_ops
from benchmarks.runner.case import DTYPES, Args, Case, randn

_DATA: dict[str, Callable[[Tensor], Tensor]] = {
    "constant": torch.ones_like,
    "ascending": lambda x: x.sort().values,
    "mostly -inf": lambda x: x.where(x > 3.5, -inf),
}


def topk(
    rows: int,
    width: int,
    k: int,
    target: float | None = None,
    dtype: str = "fp32",
    dim: int = -1,
    data: str | None = None,
    backward: bool = False,
) -> Case:
    def inputs() -> Args:
        (x,) = randn(dtype, (rows, width), grad=backward)()
        return (_DATA[data](x) if data else x,)

    def check(outputs: list[Tensor], args: Args) -> None:
        # torch leaves the indices of equal values open, so they are judged by what they point at.
        values, indices, x = *outputs[:2], args[0]
        assert torch.equal(values, torch.topk(x, k, dim).values)
        assert torch.equal(values, x.gather(dim, indices))
        assert indices.sort(dim).values.diff(dim=dim).all()
        if backward:
            assert torch.equal(outputs[2], torch.zeros_like(x).scatter(dim, indices, args[1][0]))

    details = ("" if dim == -1 else f" dim{dim}") + (f" {data}" if data else "")
    slices, itemsize = (rows if dim == -1 else width), DTYPES[dtype].itemsize
    return Case(
        f"topk {'fwd+bwd ' * backward}{dtype} {rows}x{width} k{k}{details}",
        inputs,
        partial(hpc_ops.topk, k=k, dim=dim),
        partial(torch.topk, k=k, dim=dim),
        target=target,
        backward=backward,
        nbytes=(rows * width * itemsize + slices * k * (itemsize + 8)) * (1 + backward),
        check=check,
    )


CASES = [
    topk(16384, 128, 8, 10),
    topk(16384, 256, 8, 12),
    topk(64, 128256, 50, 5),
    topk(1, 128256, 50, 5),
]

UNTUNED = [
    topk(16384, 256, 8, backward=True),
    topk(1, 64, 1),
    topk(65536, 8, 2),
    topk(16384, 256, 8, dtype="bf16"),
    topk(16384, 128, 128),
    topk(8192, 1000, 5, dtype="fp16"),
    topk(4096, 1024, 1024),
    topk(16384, 1024, 1024, dtype="bf16"),
    topk(4096, 4096, 64),
    topk(1024, 32768, 32, dtype="bf16"),
    topk(256, 50257, 40, dtype="bf16"),
    topk(8, 151936, 1024),
    topk(1, 1 << 26, 100),
    topk(19, 1 << 22, 2, dim=0),
    topk(256, 16384, 8, dim=0),
    topk(32768, 512, 16, dim=0),
    *(topk(64, 128256, 50, data=data) for data in _DATA),
]
