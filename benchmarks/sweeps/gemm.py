"""Times `linear` by its default route against eager torch, on seeded random shapes."""

import argparse
import math
import random
import sys
from collections.abc import Iterator
from statistics import geometric_mean
from typing import NamedTuple

import torch
import torch.nn.functional as F

import hpc_ops
from benchmarks.runner.case import DTYPES
from hpc_ops.profiling import compare
from hpc_ops.profiling.accuracy import assert_accurate

_LONGEST_SIDE = 16384
_ALIGNMENT = 8
_SLOWEST_ALLOWED = 0.95
# Enough to miss L2 with inputs of 2 MB or more. Smaller ones stay there for both rivals.
_MOST_COPIES = 48
_ROTATED_BYTES = 100e6

Shape = tuple[int, int, int]


class Result(NamedTuple):
    shape: Shape
    plan: hpc_ops.Plan
    ratio: float

    @property
    def aligned(self) -> bool:
        return all(side % _ALIGNMENT == 0 for side in self.shape)


def shapes(seed: int, count: int) -> Iterator[Shape]:
    """M, N and K are log-uniform. Every other shape is rounded up to multiples of 8."""
    draw = random.Random(seed)
    for index in range(count):
        multiple = 1 if index % 2 else _ALIGNMENT
        sides = (round(math.exp(draw.uniform(0, math.log(_LONGEST_SIDE)))) for _ in range(3))
        m, n, k = (multiple * math.ceil(side / multiple) for side in sides)
        yield m, n, k


def run(shape: Shape, dtype: torch.dtype, device: str) -> Result:
    m, n, k = shape
    x, weight = (torch.randn(rows, k, dtype=dtype, device=device) for rows in (m, n))
    exact = F.linear(x.double(), weight.double())
    assert_accurate(hpc_ops.linear(x, weight), F.linear(x, weight), exact, str(shape))
    copies = min(_MOST_COPIES, 1 + math.ceil(_ROTATED_BYTES / (x.nbytes + weight.nbytes)))
    rivals = {"ours": hpc_ops.linear, "eager": F.linear}
    times = compare(rivals, x, weight, samples=5, sample_ms=0.6, copies=copies)
    ours, eager = (times[name].time_us for name in rivals)
    plan = hpc_ops.plan(hpc_ops.linear, x, weight)
    print(f"{shape}: {ours:.2f} us, {eager / ours:.2f}x, {plan.name}", file=sys.stderr)
    return Result(shape, plan, eager / ours)


def summary(results: list[Result]) -> str:
    lines = [
        f"| Shapes | Count | Geometric mean | Under {_SLOWEST_ALLOWED}x | Worst | Left to cuBLAS |",
        "|---|--:|--:|--:|---|--:|",
    ]
    for name, aligned in (("Multiples of 8", True), ("Others", False)):
        if group := [result for result in results if result.aligned == aligned]:
            worst = min(group, key=lambda result: result.ratio)
            cells = (
                name,
                len(group),
                f"{geometric_mean(result.ratio for result in group):.2f}x",
                sum(result.ratio < _SLOWEST_ALLOWED for result in group),
                f"{worst.ratio:.2f}x at {' x '.join(map(str, worst.shape))}",
                sum(result.plan.vendor for result in group),
            )
            lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sweeps.gemm", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    args = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("expected a GPU, got none")
    drawn = shapes(args.seed, args.count)
    print(summary([run(shape, DTYPES[args.dtype], "cuda") for shape in drawn]))
    print(f"\n{torch.cuda.get_device_name()}; torch {torch.__version__}; {args.dtype}.")


if __name__ == "__main__":
    main()
