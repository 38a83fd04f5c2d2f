"""`python -m build_support.spills`: tabulates ptxas's reports, and fails on slow code."""

import re
import subprocess
from dataclasses import dataclass

from build_support import ROOT, BuildError
from build_support.builder import REPORT_LIST

_FUNCTION = re.compile(
    r"(?:Compiling entry function '\S+' for '(?P<architecture>\w+)'\n.*)?"
    r"Function properties for (?P<name>\S+)\n"
    r" *(?P<stack>\d+) bytes stack frame, (?P<stores>\d+) bytes spill stores, "
    r"(?P<loads>\d+) bytes spill loads(?:\n.*Used (?P<registers>\d+) registers)?"
)
_SLOWDOWN = re.compile(r"^.*(?:wgmma.*serialized|setmaxnreg.*ignored).*$", re.MULTILINE)
_NAME_NOISE = re.compile(r"^void |hpc::|\(anonymous namespace\)::|__nv_")


@dataclass(frozen=True)
class Usage:
    """One function's resources. A device function that was not inlined reports only its bytes."""

    name: str
    architecture: str
    registers: str
    stack: int
    spilled: int


def parse_usages(report: str) -> list[Usage]:
    return [
        Usage(
            match["name"],
            match["architecture"] or "-",
            match["registers"] or "-",
            int(match["stack"]),
            int(match["stores"]) + int(match["loads"]),
        )
        for match in _FUNCTION.finditer(report)
    ]


def find_slowdowns(report: str) -> list[str]:
    """ptxas's notices that it undid a Hopper kernel's pipelining or register split."""
    return _SLOWDOWN.findall(report)


def _readable(names: list[str]) -> list[str]:
    demangled = subprocess.check_output(["c++filt", "-p"], input="\n".join(names), text=True)
    return [_NAME_NOISE.sub("", name) for name in demangled.splitlines()]


def main() -> None:
    if not (ROOT / REPORT_LIST).exists():
        raise BuildError("expected a finished build to check, got none: run `make build`")
    problems = []
    print("arch    registers  stack  spills  kernel")
    for path in (ROOT / REPORT_LIST).read_text().splitlines():
        report = (ROOT / path).read_text()
        usages = parse_usages(report)
        for usage, name in zip(usages, _readable([usage.name for usage in usages]), strict=True):
            row = f"{usage.architecture:8}{usage.registers:>9}{usage.stack:7}{usage.spilled:8}"
            print(f"{row}  {name}")
            if usage.spilled:
                problems.append(f"{path}: {name} spills {usage.spilled} bytes")
        problems += [f"{path}: {notice}" for notice in find_slowdowns(report)]
    if problems:
        raise BuildError("\n  ".join(["expected no spills or slowdowns, got:", *problems]))
    print("hpc_ops: no spills, serialized wgmma or ignored setmaxnreg")


if __name__ == "__main__":
    main()
