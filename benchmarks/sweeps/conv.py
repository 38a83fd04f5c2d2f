"""Times `conv2d` by its default route against cuDNN, on every layer of four image networks."""

import argparse
import sys
from collections import Counter
from typing import NamedTuple

import torch

from benchmarks.conv import conv2d
from benchmarks.runner.case import PASSES
from benchmarks.runner.steps import make_args, plain_step
from benchmarks.sweeps.conv_layers import LAYERS, NETWORKS, Layer
from hpc_ops.profiling import compare

_SLOWEST_ALLOWED = 0.95
# Enough to miss L2 with inputs of 4 MB or more. Smaller ones stay there for both rivals.
_MOST_COPIES = 24
_ROTATED_BYTES = 100e6


class Times(NamedTuple):
    ours: float
    eager: float

    @property
    def ratio(self) -> float:
        return self.eager / self.ours


def run(layer: Layer, batch: int, backward: bool, dtype: str, layout: str, device: str) -> Times:
    case = conv2d(batch, layer, backward, dtype=dtype, layout=layout)
    args = make_args(case, torch.device(device))
    copies = min(_MOST_COPIES, 2 + int(_ROTATED_BYTES / (args[0].nbytes + args[1].nbytes)))
    rivals = {"ours": plain_step(case, case.ours), "eager": plain_step(case, case.stock)}
    with case.context():
        measured = compare(rivals, *args, samples=3, sample_ms=0.3, copies=copies)
    times = Times(*(measured[name].time_us for name in rivals))
    print(f"{case.name}: {times.ours:.1f} us, {times.ratio:.2f}x", file=sys.stderr)
    return times


def summary(results: dict[tuple[int, bool], dict[Layer, Times]]) -> str:
    """`results` is by batch, and by whether backward is included."""
    lines = [
        f"| Network | Batch | Pass | Sum, us | Speed-up | Under {_SLOWEST_ALLOWED}x | Worst |",
        "|---|--:|---|--:|--:|--:|---|",
    ]
    for name, network in NETWORKS.items():
        for (batch, backward), times in results.items():
            cells = name, batch, PASSES[backward], *_cells(network, times)
            lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines)


def _cells(network: Counter[Layer], times: dict[Layer, Times]) -> tuple[str, ...]:
    total = Times(*(sum(times[layer][i] * n for layer, n in network.items()) for i in range(2)))
    slow = sum(times[layer].ratio < _SLOWEST_ALLOWED for layer in network)
    worst = min(network, key=lambda layer: times[layer].ratio)
    return (
        f"{total.ours:.0f}",
        f"{total.ratio:.2f}x",
        f"{slow} of {len(network)}",
        f"{times[worst].ratio:.2f}x at {worst}",
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sweeps.conv", description=__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 128])
    parser.add_argument("--passes", choices=PASSES.values(), nargs="+", default=[*PASSES.values()])
    parser.add_argument("--dtype", choices=("bf16", "fp16", "tf32", "fp32"), default="bf16")
    parser.add_argument("--layout", choices=("nhwc", "nchw"), default="nhwc")
    args = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("expected a GPU, got none")
    options = args.dtype, args.layout, "cuda"
    results = {
        (batch, backward): {layer: run(layer, batch, backward, *options) for layer in LAYERS}
        for batch in args.batches
        for backward, name in PASSES.items()
        if name in args.passes
    }
    print(summary(results))
    versions = f"torch {torch.__version__}; cuDNN {torch.backends.cudnn.version()}"
    print(f"\n{torch.cuda.get_device_name()}; {versions}; {args.dtype}, {args.layout}.")


if __name__ == "__main__":
    main()
