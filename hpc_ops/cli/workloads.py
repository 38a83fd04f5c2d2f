"""Calls that a command line can name by a function and its sizes, as in `linear:16x4096x4096`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import hpc_ops


class _Inputs(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    requires_grad: bool

    def __call__(self, *shape: int) -> Tensor:
        return torch.randn(shape, **self._asdict())

    def labels(self, count: int, classes: int) -> Tensor:
        return torch.randint(classes, (count,), device=self.device)


# The meaning of each size, and the call.
FUNCTIONS: dict[str, tuple[str, Callable[..., Tensor]]] = {
    "linear": ("MxNxK", lambda new, m, n, k: hpc_ops.linear(new(m, k), new(n, k))),
    "linear_bias": ("MxNxK", lambda new, m, n, k: hpc_ops.linear(new(m, k), new(n, k), new(n))),
    "matmul": ("MxNxK", lambda new, m, n, k: hpc_ops.matmul(new(m, k), new(k, n))),
    "bmm": ("BxMxNxK", lambda new, b, m, n, k: hpc_ops.bmm(new(b, m, k), new(b, k, n))),
    "rms_norm": ("ROWSxWIDTH", lambda new, m, n: hpc_ops.rms_norm(new(m, n), (n,), new(n))),
    "layer_norm": (
        "ROWSxWIDTH",
        lambda new, m, n: hpc_ops.layer_norm(new(m, n), (n,), new(n), new(n)),
    ),
    "softmax": ("ROWSxWIDTH", lambda new, m, n: hpc_ops.softmax(new(m, n), -1)),
    "cross_entropy": (
        "ROWSxCLASSES",
        lambda new, m, n: hpc_ops.cross_entropy(new(m, n), new.labels(m, n)),
    ),
    "linear_cross_entropy": (
        "TOKENSxCLASSESxHIDDEN",
        lambda new, m, n, k: hpc_ops.linear_cross_entropy(new(m, k), new(n, k), new.labels(m, n)),
    ),
    "batch_norm": (
        "NxCxHxW",
        lambda new, n, c, h, w: hpc_ops.batch_norm(
            new(n, c, h, w), None, None, new(c), new(c), True
        ),
    ),
    "group_norm": (
        "NxCxHxWxGROUPS",
        lambda new, n, c, h, w, groups: hpc_ops.group_norm(new(n, c, h, w), groups, new(c), new(c)),
    ),
    "topk": ("ROWSxWIDTHxK", lambda new, m, n, k: hpc_ops.topk(new(m, n), k)[0]),
    "moe_route": ("TOKENSxEXPERTSxK", lambda new, m, n, k: hpc_ops.moe_route(new(m, n), k)[0]),
    "gelu": ("ROWSxWIDTH", lambda new, m, n: hpc_ops.gelu(new(m, n))),
    "swiglu": ("ROWSxWIDTH", lambda new, m, n: hpc_ops.swiglu(new(m, n), new(m, n))),
    "transpose_copy": ("ROWSxWIDTH", lambda new, m, n: hpc_ops.transpose_copy(new(m, n), 0, 1)),
}


class Workload(NamedTuple):
    function: str
    sizes: tuple[int, ...]

    @classmethod
    def parse(cls, text: str) -> "Workload":
        function, _, shape = text.partition(":")
        if function not in FUNCTIONS:
            raise ValueError(f"expected {text!r} to start with one of {', '.join(FUNCTIONS)}")
        meaning, sizes = FUNCTIONS[function][0], shape.lower().split("x")
        are_counts = all(size.isdecimal() and 0 < int(size) < 2**63 for size in sizes)
        if len(sizes) != len(meaning.split("x")) or not are_counts:
            raise ValueError(f"expected {function}:{meaning} with positive sizes, got {text!r}")
        return cls(function, tuple(map(int, sizes)))

    def __str__(self) -> str:
        return f"{self.function}:{'x'.join(map(str, self.sizes))}"

    def run(self, device: torch.device, dtype: torch.dtype, backward: bool) -> None:
        out = FUNCTIONS[self.function][1](_Inputs(device, dtype, backward), *self.sizes)
        if backward:
            out.backward(torch.randn_like(out))
