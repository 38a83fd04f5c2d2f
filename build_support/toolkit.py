"""Finds a CUDA toolkit, and the headers and libraries that belong to an nvcc."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

OLDEST_MAJOR = 13


@dataclass(frozen=True)
class Toolkit:
    nvcc: Path
    version: str
    root: Path  # holds include/ and the static runtime

    @property
    def include_dirs(self) -> list[Path]:
        return [self.root / "include", self.root / "include/cccl"]

    @property
    def library_dirs(self) -> list[Path]:
        return [self.root / "lib", self.root / "lib64"]

    def machine_codes(self) -> list[str]:
        """The architectures it compiles for, as sm_80 and so on."""
        return subprocess.check_output([self.nvcc, "--list-gpu-code"], text=True).split()


def system_toolkit() -> Toolkit | None:
    """A recent enough toolkit: in CUDA_HOME if that is set, else on PATH or in its usual place."""
    home = os.environ.get("CUDA_HOME")
    candidates = [f"{home}/bin/nvcc"] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]
    toolkits = (inspect_nvcc(Path(program)) for program in map(shutil.which, candidates) if program)
    return next(filter(None, toolkits), None)


def inspect_nvcc(nvcc: Path) -> Toolkit | None:
    """The toolkit behind `nvcc`, or None if it is too old or does not run."""
    # The program may be a wrapper script, so its own path says nothing about the toolkit's.
    steps = subprocess.run(
        [nvcc, "-dryrun", "-E", "-x", "cu", os.devnull], capture_output=True, text=True
    ).stderr
    version = re.search(r"__CUDACC_VER_MAJOR__=(\d+) -D__CUDACC_VER_MINOR__=(\d+)", steps)
    include = re.search(r'INCLUDES="-I([^"]+)"', steps)
    if version is None or include is None or int(version[1]) < OLDEST_MAJOR:
        return None
    return Toolkit(nvcc, f"{version[1]}.{version[2]}", Path(include[1]).parent.resolve())
