"""Trains a small transformer on hpc_ops and in stock PyTorch, and compares error and speed."""

import argparse
import sys
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hpc_ops.cli.demo.training import Trainer, make_batches
from hpc_ops.cli.demo.transformer import HEAD_WIDTH, Size, Transformer
from hpc_ops.profiling import compare
from hpc_ops.runtime import cards, library
from hpc_ops.runtime.plans import Plan, explain

# GPT-2 small's blocks and context.
GPU_SIZE = Size(layers=4, heads=12, vocabulary=1024, batch=32, length=1024)
CPU_SIZE = Size(layers=1, heads=1, vocabulary=32, batch=4, length=16)
DTYPE = torch.bfloat16
LIBRARIES = ("stock", "hpc_ops")
MODES = ("eager", "compiled")
_SIZE_OPTIONS = {
    "layers": "transformer blocks",
    "heads": f"attention heads, each adding {HEAD_WIDTH} to the model's width",
    "batch": "sequences in a step",
    "length": "tokens in a sequence",
}


class Record(NamedTuple):
    """What one training run showed."""

    first_gradient: Tensor
    first_loss: float
    last_loss: float
    calls_in_a_step: list[Plan]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=_positive, default=20, help="steps to train (default 20)")
    for field, meaning in _SIZE_OPTIONS.items():
        default = f"default {getattr(GPU_SIZE, field)} on a GPU"
        parser.add_argument(f"--{field}", type=_positive, help=f"{meaning} ({default})")


def run(options: argparse.Namespace) -> int:
    on_gpu = torch.cuda.is_available() and cards.has_kernels(torch.cuda.current_device())
    size = GPU_SIZE if on_gpu else CPU_SIZE
    chosen = {field: value for field in _SIZE_OPTIONS if (value := getattr(options, field))}
    size = size._replace(**chosen)
    if on_gpu:
        library.extension()  # without a build, fail before the minute of compiling
    else:
        torch.set_num_threads(1)  # on tensors this small, threads only wait for each other
    _introduce(size, on_gpu)
    try:
        return _compete(size, options.steps, "cuda" if on_gpu else "cpu")
    except torch.OutOfMemoryError:
        print(f"The card ran out of memory: try a --batch under {size.batch}.", file=sys.stderr)
        return 1


def make_trainers(size: Size, steps: int, device: str) -> tuple[Trainer, dict[str, Trainer]]:
    """The fp32 run and the rivals, named like "eager stock", all on the same weights and data."""
    torch.manual_seed(0)
    batches = make_batches(size, steps, device)
    with torch.device(device):
        # Rounded once for all, so that the errors are those of the arithmetic alone.
        start = Transformer(size, fused=False).to(DTYPE).state_dict()

    def trainer(library_name: str, dtype: torch.dtype, backend: str | None) -> Trainer:
        with torch.device(device):
            model = Transformer(size, fused=library_name == "hpc_ops").to(dtype)
        model.load_state_dict(start)
        return Trainer(model, batches, backend)

    # On the CPU, Inductor would need a C++ compiler.
    backends = (None, "inductor" if device == "cuda" else "aot_eager")
    rivals = {
        f"{mode} {name}": trainer(name, DTYPE, backend)
        for mode, backend in zip(MODES, backends, strict=True)
        for name in LIBRARIES
    }
    return trainer("stock", torch.float32, None), rivals


def _compete(size: Size, steps: int, device: str) -> int:
    fp32, rivals = make_trainers(size, steps, device)
    exact = _train("fp32 stock", fp32, steps)
    records = {name: _train(name, trainer, steps) for name, trainer in rivals.items()}
    errors = {name: _distance(record, exact) for name, record in records.items()}
    timings = compare(
        {name: lambda _, step=trainer.step: step() for name, trainer in rivals.items()},
        torch.empty(0, device=device),  # tells the timer where the work is
        copies=1,
        wall=True,
        # Long enough for the card to settle at the clock that each rival's power draw allows.
        sample_ms=300 if device == "cuda" else 1,
    )
    step_ms = {name: timing.time_us / 1e3 for name, timing in timings.items()}

    print(f"\n{'':18}{'gradient error':>16}{'last loss':>11}{'ms a step':>11}{'speed-up':>10}")
    print(f"{'fp32 stock':18}{'':16}{exact.last_loss:11.4f}")
    for name, record in records.items():
        stock = name.replace("hpc_ops", "stock")
        is_contest = name != stock and device == "cuda"
        speedup = f"{step_ms[stock] / step_ms[name]:9.2f}x" if is_contest else ""
        print(
            f"{name:18}{errors[name]:16.2e}{record.last_loss:11.4f}{step_ms[name]:11.2f}{speedup}"
        )
    print(
        "\nThe error is the relative distance of the first step's gradient from the fp32 run's.\n"
        "Times are medians of whole steps (forward, backward, AdamW), with the rivals interleaved."
    )
    print(f"\nOne eager step on hpc_ops:\n{_tally(records['eager hpc_ops'].calls_in_a_step)}")
    if device == "cpu":
        print("\nNo kernel of hpc_ops ran, so these times say nothing about its speed.")

    # Written so that NaN fails.
    if all(errors[f"{mode} hpc_ops"] <= 2 * errors[f"{mode} stock"] for mode in MODES):
        return 0
    print("hpc_ops's error is over twice stock's. Please report this output.", file=sys.stderr)
    return 1


def _introduce(size: Size, on_gpu: bool) -> None:
    if on_gpu:
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    else:
        print(
            "No usable GPU: running a tiny model on the CPU, on the reference path (stock PyTorch)"
            "\nand compiled with aot_eager. `python -m hpc_ops doctor` says why.\n"
        )
    print(
        f"A {size.layers}-layer transformer of width {size.width} in bf16, "
        f"on {size.batch} x {size.length} tokens a step\n"
    )


def _train(name: str, trainer: Trainer, steps: int) -> Record:
    print(f"training {name:18}", end="", flush=True)
    with explain() as calls:
        first_loss = loss = trainer.step()
    gradient = trainer.gradient()
    for _ in range(steps - 1):
        loss = trainer.step()
    record = Record(gradient, first_loss.item(), loss.item(), calls)
    print(f"loss {record.first_loss:.4f} -> {record.last_loss:.4f} in {steps} steps")
    return record


def _distance(record: Record, exact: Record) -> float:
    return (record.first_gradient.dist(exact.first_gradient) / exact.first_gradient.norm()).item()


def _tally(calls: Sequence[Plan]) -> str:
    counts = Counter(f"{call.op} on {call.algorithm}" for call in calls)
    return "\n".join(f"{count:5} {route}" for route, count in counts.items())


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)
