"""Checks the installation, shows what runs where, and gives the fix for what is wrong."""

import argparse
import textwrap
from collections.abc import Iterator

from hpc_ops.cli.doctor import checks, trials
from hpc_ops.cli.doctor.checks import Finding, Status
from hpc_ops.cli.doctor.machine import inspect_machine

_LINE_WIDTH = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--require-gpu",
        action="store_true",
        help="count it as a problem if no card here can run the kernels",
    )


def run(options: argparse.Namespace) -> int:
    problems = 0
    for finding in _examine(options.require_gpu):
        _show(f"{finding.status.value:8}{finding.subject:10}", finding.detail)
        if finding.fix:
            _show(f"{'':8}{'fix':10}", finding.fix)
        problems += finding.status is Status.PROBLEM
    print(f"\n{problems or 'No'} problem{'' if problems == 1 else 's'} found.")
    return 1 if problems else 0


def _examine(require_gpu: bool) -> Iterator[Finding]:
    machine = inspect_machine()
    yield from checks.diagnose(machine, require_gpu)
    yield checks.load_settings()
    yield checks.read_tuning_file()
    for gpu in machine.gpus:
        if checks.can_launch(machine, gpu):
            yield from trials.try_out(gpu.device)
    yield from trials.try_out("cpu")


def _show(heading: str, text: str) -> None:
    wrapper = textwrap.TextWrapper(
        _LINE_WIDTH, heading, " " * len(heading), break_long_words=False, break_on_hyphens=False
    )
    print(wrapper.fill(text), flush=True)
