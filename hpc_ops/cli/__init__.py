"""`python -m hpc_ops`. Each command is a module with `add_arguments` and `run`."""

import argparse
import sys
from collections.abc import Sequence

from hpc_ops._version import __version__
from hpc_ops.cli import demo, doctor, tune
from hpc_ops.runtime.errors import KernelsNotBuiltError, SettingsError, StrictError

_COMMANDS = {"demo": demo, "doctor": doctor, "tune": tune}


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status."""
    parser = argparse.ArgumentParser(prog="python -m hpc_ops")
    parser.add_argument("--version", action="version", version=f"hpc_ops {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
    options = parser.parse_args(arguments)
    try:
        return _COMMANDS[options.command].run(options)
    except (KernelsNotBuiltError, SettingsError, StrictError) as error:
        print(f"{error}\n`python -m hpc_ops doctor` checks the installation.", file=sys.stderr)
        return 1
