"""Runs one incremental build of the extension module."""

import filecmp
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from build_support import BUILD_DIR, ROOT, BuildError
from build_support.options import Options, read_options
from build_support.recipe import LIBRARY, ninja_file, report_path
from build_support.requirements import CUTLASS_VERSION, installed_file
from build_support.sources import find_families, find_sources
from build_support.toolkit import Toolkit, inspect_nvcc, system_toolkit

# Lists the ptxas reports of the last build, and exists only if that build succeeded.
REPORT_LIST = BUILD_DIR / "reports.txt"


def build_library(destination: Path) -> None:
    """Compiles what is out of date, and copies the library to `destination` if it differs."""
    options = read_options(find_families(ROOT))
    toolkit = _toolkit_for(options)
    # Not whichever is on PATH: one ninja version discards another's log and rebuilds everything.
    ninja = installed_file("ninja", "bin/ninja")
    print(
        f"hpc_ops: building [{' '.join(options.families)}] for "
        f"[{' '.join(map(str, options.targets))}] with CUDA {toolkit.version} ({toolkit.nvcc})",
        flush=True,
    )
    with _exclusive_build_dir():
        (ROOT / REPORT_LIST).unlink(missing_ok=True)
        sources = find_sources(ROOT, options)
        recipe = BUILD_DIR / "build.ninja"
        (ROOT / recipe).write_text(ninja_file(sources, options, toolkit, _cutlass_headers()))
        if subprocess.run([ninja, "-f", recipe, f"-j{options.jobs}"], cwd=ROOT).returncode:
            raise BuildError("the kernels did not build; the compiler's messages are above")
        reports = [report_path(source, options) for source in sources if source.suffix == ".cu"]
        (ROOT / REPORT_LIST).write_text("".join(f"{report}\n" for report in reports))
        _publish(ROOT / LIBRARY, destination)


def _toolkit_for(options: Options) -> Toolkit:
    toolkit = system_toolkit() or inspect_nvcc(installed_file("nvidia-cuda-nvcc", "bin/nvcc"))
    if toolkit is None:
        raise BuildError("expected CUDA 13 or later and a g++ that it can run, got no such pair")
    known = toolkit.machine_codes()
    for target in options.targets:
        if not target.ptx and target.code not in known:
            raise BuildError(
                f"TORCH_CUDA_ARCH_LIST: expected architectures that CUDA {toolkit.version} knows "
                f"({' '.join(known)}), got {target}"
            )
    return toolkit


@contextmanager
def _exclusive_build_dir() -> Iterator[None]:
    """Makes a second build in this checkout wait, since ninja takes no lock of its own."""
    import fcntl  # absent on Windows, where setup.py still imports this module

    (ROOT / BUILD_DIR).mkdir(parents=True, exist_ok=True)
    with (ROOT / BUILD_DIR / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _cutlass_headers() -> Path:
    """A copy, since each isolated pip build has the headers under a new path and date."""
    headers = BUILD_DIR / f"cutlass-{CUTLASS_VERSION}"
    if not (ROOT / headers).exists():
        marker = installed_file("nvidia-cutlass", "include/cutlass/cutlass.h", CUTLASS_VERSION)
        partial = ROOT / BUILD_DIR / "cutlass.partial"
        shutil.copytree(marker.parents[1], partial, dirs_exist_ok=True)
        partial.rename(ROOT / headers)
    return headers


def _publish(library: Path, destination: Path) -> None:
    if destination.exists() and filecmp.cmp(library, destination):
        return
    destination.parent.mkdir(parents=True, exist_ok=True)
    # Renamed into place: writing over a library crashes the processes that have it loaded.
    partial = destination.with_suffix(".partial.so")
    shutil.copy2(library, partial)
    partial.replace(destination)
