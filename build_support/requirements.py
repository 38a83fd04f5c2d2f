"""The Python packages that a build needs, and where their files are.

`python -m build_support.requirements GROUP` prints a requirements file, so that the Makefile can
fill a venv without tying it to one checkout. GROUP is `runtime`, `kernels` or an extra's name.
"""

import shlex
import sys
import tomllib
from importlib import metadata
from pathlib import Path

from build_support import ROOT, BuildError
from build_support.options import skip_reason
from build_support.toolkit import system_toolkit

CUTLASS_VERSION = "4.2.0.0"
# nvcc's wheel does not pin its parts, and its ptxas refuses PTX from a newer nvvm.
_COMPILER_PARTS = ("cuda-nvcc", "nvvm", "cuda-crt", "cuda-runtime", "cuda-cccl")


def kernel_requirements() -> list[str]:
    if skip_reason():
        return []
    compiler = [] if system_toolkit() else [f"nvidia-{part}==13.0.*" for part in _COMPILER_PARTS]
    return ["ninja>=1.11", f"nvidia-cutlass=={CUTLASS_VERSION}", *compiler]


def installed_file(distribution: str, path: str, version: str | None = None) -> Path:
    """The place of a distribution's file, found without importing any of its code."""
    try:
        found = metadata.distribution(distribution)
    except metadata.PackageNotFoundError:
        raise _unmet(distribution, "none") from None
    if version not in (None, found.version):
        raise _unmet(f"{distribution} {version}", found.version)
    for file in found.files or []:
        if file.match(path):
            return Path(file.locate()).resolve()
    raise _unmet(f"{distribution} with {path}", f"{found.version} without it")


def _unmet(expected: str, got: str) -> BuildError:
    return BuildError(
        f"expected the package {expected}, got {got}. Run `pip install --no-deps "
        f"{shlex.join(kernel_requirements())}`, or set HPC_OPS_BUILD_KERNELS=0 to skip the kernels"
    )


def group_requirements(group: str) -> list[str]:
    if group == "kernels":
        return kernel_requirements()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extra = [] if group == "runtime" else project["optional-dependencies"][group]
    return [*project["dependencies"], *extra]


if __name__ == "__main__":
    print(*group_requirements(sys.argv[1]), sep="\n")
