"""What to build, from the environment variables and the torch that will load the result."""

import os
import runpy
import site
import sys
import sysconfig
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path

from build_support import BuildError
from build_support.architectures import DEFAULT, OLDEST, Target, parse_targets

_PREFIX = "HPC_OPS_BUILD_"
_VARIABLES = ("HPC_OPS_BUILD_FAMILIES", "HPC_OPS_BUILD_KERNELS")


@dataclass(frozen=True)
class Options:
    targets: list[Target]
    families: list[str]
    jobs: int


def read_options(all_families: list[str]) -> Options:
    targets = _listed_targets()
    if old := [str(target) for target in targets if target.capability < OLDEST]:
        print(f"hpc_ops: leaving out {' '.join(old)}: cards before 8.0 take the reference path")
    targets = [target for target in targets if target.capability >= OLDEST]
    return Options(targets, _families(all_families), _jobs())


def skip_reason() -> str | None:
    """Why no kernels are to be built, or None if they are."""
    if unknown := [
        name for name in os.environ if name.startswith(_PREFIX) and name not in _VARIABLES
    ]:
        raise BuildError(f"expected {' or '.join(_VARIABLES)}, got {', '.join(unknown)}")
    switch = os.environ.get("HPC_OPS_BUILD_KERNELS") or "1"
    if switch not in ("0", "1"):
        raise BuildError(f"HPC_OPS_BUILD_KERNELS: expected 0 or 1, got {switch!r}")
    if switch == "0":
        return "HPC_OPS_BUILD_KERNELS is 0"
    if not sys.platform.startswith("linux"):
        return f"the kernels need Linux and this is {sys.platform}"
    if _torch_lacks_cuda():
        return "the installed torch is not a CUDA build"
    if all(target.capability < OLDEST for target in _listed_targets()):
        return "TORCH_CUDA_ARCH_LIST has no architecture from 8.0 on"
    return None


def _torch_lacks_cuda() -> bool:
    """False also where torch is not installed yet: on Linux, pip then takes a CUDA build."""
    # pip's build isolation takes the target environment off sys.path but keeps its interpreter.
    folders = [*sys.path, sysconfig.get_path("purelib"), sysconfig.get_path("platlib")]
    if site.ENABLE_USER_SITE:
        folders.append(site.getusersitepackages())
    spec = PathFinder.find_spec("torch", folders)
    if spec is None or spec.origin is None:
        return False
    return runpy.run_path(str(Path(spec.origin).with_name("version.py"))).get("cuda") is None


def _listed_targets() -> list[Target]:
    return parse_targets(os.environ.get("TORCH_CUDA_ARCH_LIST", "")) or parse_targets(DEFAULT)


def _families(all_families: list[str]) -> list[str]:
    listed = set(os.environ.get("HPC_OPS_BUILD_FAMILIES", "").replace(",", " ").split())
    if unknown := sorted(listed.difference(all_families)):
        raise BuildError(
            f"HPC_OPS_BUILD_FAMILIES: expected some of {', '.join(all_families)}, "
            f"got {', '.join(unknown)}"
        )
    return sorted(listed or all_families)


def _jobs() -> int:
    # ninja's own default, two more than the cores, only adds to nvcc's peak memory.
    text = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
    if not text.isdecimal() or int(text) == 0:
        raise BuildError(f"MAX_JOBS: expected a positive integer, got {text!r}")
    return int(text)
