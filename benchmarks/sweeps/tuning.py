"""How much faster tuned plans are than the planners' own choices, over seeded random shapes.

python -m benchmarks.sweeps.tuning [--count N] [--seed N] [FUNCTION ...]
"""

import argparse
import math
import random
import tempfile
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean

import torch

import hpc_ops
from hpc_ops.cli.workloads import Workload
from hpc_ops.tuning import Result

_MOST_ELEMENTS = 2**26
_WORST_SHOWN = 15

# `side(low, high)` draws a size.
_SIZES: dict[str, Callable[[Callable[[int, int], int]], Sequence[int]]] = {
    "linear": lambda side: [side(1, 8192), side(8, 8192), side(8, 8192)],
    "bmm": lambda side: [side(2, 1024), side(4, 256), side(4, 256), side(4, 256)],
    "batch_norm": lambda side: [side(2, 128), side(16, 1024), *[side(4, 112)] * 2],
    "group_norm": lambda side: [side(1, 64), 32 * side(1, 32), *[side(4, 112)] * 2, 32],
    "topk": lambda side: [side(1, 16384), side(64, 131072), side(1, 64)],
    "moe_route": lambda side: [side(1, 65536), side(8, 256), side(1, 8)],
    **dict.fromkeys(
        ("rms_norm", "layer_norm", "softmax", "cross_entropy", "swiglu", "transpose_copy"),
        lambda side: [side(1, 65536), side(32, 65536)],
    ),
}


def workloads(functions: Sequence[str], count: int, seed: int) -> Iterator[Workload]:
    """Sides are log-uniform, and multiples of 8 in every other round."""
    draw = random.Random(seed)
    for turn in range(count):

        def side(low: int, high: int, multiple: int = 1 if turn % 2 else 8) -> int:
            size = round(math.exp(draw.uniform(math.log(low), math.log(high))))
            return -(-size // multiple) * multiple

        for function in functions:
            sizes = _SIZES[function](side)
            while function != "linear" and math.prod(sizes[:4]) > _MOST_ELEMENTS:
                sizes = _SIZES[function](side)
            yield Workload(function, tuple(sizes))


def slowdown(result: Result) -> float:
    return result.winner.untuned_us / result.winner.us


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("functions", nargs="*", metavar="FUNCTION", help=", ".join(_SIZES))
    parser.add_argument("--count", type=int, default=8, help="shapes for each function")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    if unknown := set(options.functions) - _SIZES.keys():
        parser.error(f"expected functions among {', '.join(_SIZES)}, got {sorted(unknown)}")
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    results: dict[str, list[Result]] = {name: [] for name in options.functions or _SIZES}
    with tempfile.TemporaryDirectory() as folder, hpc_ops.settings(tuning_dir=folder):
        for workload in workloads(list(results), options.count, options.seed):
            report = hpc_ops.autotune(workload.run, torch.device("cuda"), torch.bfloat16, True)
            results[workload.function] += report
    results["all"] = [result for some in results.values() for result in some]
    print(
        f"Untuned time over tuned time, forward and backward, on {torch.cuda.get_device_name()}\n"
    )
    print("| Function | Choices | Mean | Worst |\n|---|--:|--:|--:|")
    for name, some in results.items():
        if ratios := [*map(slowdown, some)]:
            print(f"| {name} | {len(ratios)} | {fmean(ratios):.3f} | {max(ratios):.2f} |")
    print("", *sorted(results["all"], key=slowdown, reverse=True)[:_WORST_SHOWN], sep="\n")


if __name__ == "__main__":
    main()
