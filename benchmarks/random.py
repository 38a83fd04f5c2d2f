"""Random numbers."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

import hpc_ops
from benchmarks.runner.case import DTYPES, Args, Case


def _has_moments(
    mean: float, std: float, through: Callable[[Tensor], Tensor] = lambda x: x
) -> Callable[[list[Tensor], Args], None]:
    """A coarse check: tests/random holds the distributions to their whole shape."""

    def check(results: list[Tensor], _: Args) -> None:
        got = torch.stack(torch.std_mean(through(results[0].float()))).tolist()
        torch.testing.assert_close(got, [std, mean], rtol=0, atol=0.02 * std)

    return check


_CHECKS = {
    "uniform_": _has_moments(0.5, 1 / math.sqrt(12)),
    "normal_": _has_moments(0.0, 1.0),
    "log_normal_": _has_moments(1.0, 2.0, torch.log),
}


def filled(op: str, dtype: str, exponent: int, target: float | None = None) -> Case:
    return Case(
        f"{op} {dtype} 2^{exponent}",
        lambda: (torch.zeros(1 << exponent, dtype=DTYPES[dtype]),),
        getattr(hpc_ops.random, op),
        lambda x: getattr(x, op)(),
        target=target,
        nbytes=DTYPES[dtype].itemsize << exponent,
        check=_CHECKS[op],
    )


def poisson(rate: float) -> Case:
    return Case(
        f"poisson fp32 2^24 rate {rate}",
        lambda: (torch.full((1 << 24,), float(rate)),),
        hpc_ops.random.poisson,
        torch.poisson,
        check=_has_moments(float(rate), math.sqrt(rate)),
    )


CASES = [filled("normal_", "bf16", 27, target=2)]

UNTUNED = [
    filled("normal_", "fp32", 26),
    filled("normal_", "fp16", 18),
    filled("uniform_", "bf16", 27),
    filled("uniform_", "fp32", 26),
    filled("log_normal_", "fp32", 26),
    poisson(3),
    poisson(500),
]
