"""Times the plans of each call on this card, and stores the fastest for later runs."""

import argparse
import sys

import torch

from hpc_ops.cli.workloads import FUNCTIONS, Workload
from hpc_ops.runtime import cards, config, winners
from hpc_ops.runtime.errors import TuningFileError
from hpc_ops.tuning import Result, autotune

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# The layers of a transformer with 8 billion parameters, from decoding to training.
_PROJECTIONS = "4096x4096", "6144x4096", "14336x4096", "4096x14336"
_DEFAULTS = [
    Workload.parse(text.format(tokens))
    for tokens in (1, 8, 32, 128, 512, 2048, 8192)
    for text in (
        *(f"linear:{{}}x{sizes}" for sizes in _PROJECTIONS),
        "rms_norm:{}x4096",
        "swiglu:{}x14336",
    )
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    forms = ", ".join(f"{name}:{meaning}" for name, (meaning, _) in FUNCTIONS.items())
    parser.add_argument(
        "calls",
        nargs="*",
        type=_workload,
        metavar="FUNCTION:SIZES",
        help=f"{forms} (default: the layers of an 8B transformer, at 1 to 8192 tokens)",
    )
    parser.add_argument("--dtype", choices=_DTYPES, default="bf16")
    parser.add_argument("--backward", action="store_true", help="tune the gradients too")
    parser.add_argument("--runs", help="timing runs for each plan (default: `tuning_runs`)")
    stored = parser.add_mutually_exclusive_group()
    stored.add_argument("--show", action="store_true", help="only list what is stored")
    stored.add_argument("--clear", action="store_true", help="only delete what is stored")


def run(options: argparse.Namespace) -> int:
    if options.calls and (options.show or options.clear):
        return _fail("hpc_ops: --show and --clear apply to the whole file, and take no calls")
    try:
        if options.show:
            _show()
        elif options.clear:
            winners.clear()
            print(f"Nothing is stored in {winners.path()} now.")
        else:
            return _tune(options)
    except TuningFileError as error:
        return _fail(str(error))
    return 0


def _tune(options: argparse.Namespace) -> int:
    changes = {} if options.runs is None else {"tuning_runs": options.runs}
    with config.settings(**changes):
        if not (torch.cuda.is_available() and cards.has_kernels(torch.cuda.current_device())):
            return _fail("hpc_ops: tuning needs an NVIDIA card from Ampere on, and found none")
        winners.check_writable()
        device, status = torch.device("cuda", torch.cuda.current_device()), 0
        for call in options.calls or _DEFAULTS:
            print(f"{call} in {options.dtype}", flush=True)
            try:
                print(
                    autotune(call.run, device, _DTYPES[options.dtype], options.backward), end="\n\n"
                )
            except (RuntimeError, ValueError) as error:
                status = _fail(f"{call}: {error}")
    print(f"The winners are in {winners.path()}.")
    return status


def _show() -> None:
    stored = winners.read()
    print(f"{sum(map(len, stored.values()))} tuned in {winners.path()}")
    for card, entries in stored.items():
        print(f"\n{card}", *(Result(card, *entry) for entry in entries.items()), sep="\n")


def _workload(text: str) -> Workload:
    try:
        return Workload.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _fail(message: str) -> int:
    print(message, file=sys.stderr)
    return 1
