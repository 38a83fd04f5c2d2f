"""Judges the facts about a machine, and knows the fix for each thing that can be wrong."""

import os
import platform
from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from hpc_ops._version import __version__
from hpc_ops.cli.doctor.machine import Build, Gpu, Machine, Version, parse_version
from hpc_ops.runtime import config, winners
from hpc_ops.runtime.errors import SettingsError, TuningFileError
from hpc_ops.runtime.library import INSTALL_ADVICE

OLDEST_TORCH, NEWEST_TORCH = (2, 11), (2, 14)
_OLDEST_CARD, _HOPPER = (8, 0), (9, 0)
# The first driver release for each major version of CUDA.
_DRIVER_RELEASES = {12: 525, 13: 580}
_INSTALL_TORCH = "pip install --force-reinstall 'torch=={}.{}.*'".format(*OLDEST_TORCH)


class Status(Enum):
    OK = "ok"
    NOTE = "note"
    PROBLEM = "PROBLEM"


class Finding(NamedTuple):
    status: Status
    subject: str
    detail: str
    fix: str | None = None


def diagnose(machine: Machine, require_gpu: bool = False) -> Iterator[Finding]:
    place = Path(__file__).parents[2]
    detail = f"{__version__} in {place}, on Python {platform.python_version()}"
    yield Finding(Status.OK, "hpc_ops", detail)
    yield _check_torch(machine)
    yield _check_driver(machine)
    yield _check_build(machine, require_gpu)
    for gpu in machine.gpus:
        yield _check_gpu(machine.build, gpu)
    if not any(gpu.capability >= _OLDEST_CARD for gpu in machine.gpus):
        yield _explain_no_gpu(machine, require_gpu)


def can_launch(machine: Machine, gpu: Gpu) -> bool:
    """Whether a launch on this card could show anything that `diagnose` has not."""
    has_code = machine.build is not None and _has_code_for(machine.build, gpu.capability)
    is_driven = _check_driver(machine).status is Status.OK
    return has_code and is_driven and gpu.capability >= _OLDEST_CARD


def load_settings() -> Finding:
    """Reads the config file and the variables, and puts them in force, or else the defaults."""
    path = config.config_path()
    try:
        loaded = config.load()
        config.install(loaded)
    except SettingsError as error:
        config.install(config.Settings())
        fix = (
            f"Correct or remove it, in the HPC_OPS_* variables or in {path}. "
            "Until then, every hpc_ops call raises this error."
        )
        return Finding(Status.PROBLEM, "settings", str(error).removeprefix("hpc_ops: "), fix)
    values = ", ".join(f"{key}={value}" for key, value in loaded._asdict().items())
    source = f"config file {path}" if os.path.isfile(path) else f"no config file at {path}"
    return Finding(Status.OK, "settings", f"{values}; {source}")


def read_tuning_file() -> Finding:
    try:
        stored = winners.read()
    except TuningFileError as error:
        return Finding(Status.PROBLEM, "tuning", error.problem, error.fix)
    counts = "; ".join(f"{len(entries)} for {card}" for card, entries in stored.items())
    return Finding(Status.OK, "tuning", f"tuned plans in {winners.path()}: {counts or 'none'}")


def _check_torch(machine: Machine) -> Finding:
    cuda = f"for CUDA {_dotted(machine.torch_cuda)}" if machine.torch_cuda else "without CUDA"
    detail = f"{machine.torch_version}, built {cuda}"
    if not OLDEST_TORCH <= parse_version(machine.torch_version) <= NEWEST_TORCH:
        detail += f"; hpc_ops supports {_dotted(OLDEST_TORCH)} to {_dotted(NEWEST_TORCH)}"
        return Finding(Status.PROBLEM, "torch", detail, f"Run `{_INSTALL_TORCH}`.")
    if machine.torch_cuda is None and machine.driver and machine.driver.cards:
        fix = (
            f"Install a CUDA build, which on Linux is the default: `{_INSTALL_TORCH}`. "
            "Then install hpc_ops again, to build its kernels."
        )
        return Finding(Status.PROBLEM, "torch", f"{detail}, so it cannot use the card", fix)
    return Finding(Status.OK, "torch", detail)


def _check_driver(machine: Machine) -> Finding:
    driver = machine.driver
    if driver is None:
        return Finding(Status.NOTE, "driver", "no NVIDIA driver is installed")
    if driver.error:
        fix = (
            "Check that `nvidia-smi` works. After a driver update, reboot; "
            "in a container, pass the card in, as with `docker run --gpus all`."
        )
        return Finding(Status.PROBLEM, "driver", f"it does not start: {driver.error}", fix)
    detail = f"supports CUDA {_dotted(driver.cuda)}"
    needs = {"hpc_ops": machine.build and machine.build.cuda, "torch": machine.torch_cuda}
    for package, cuda in needs.items():
        # A driver runs machine code from any toolkit of the same major version.
        if driver.cards and cuda and cuda[0] > driver.cuda[0]:
            detail += f", but {package} was built for CUDA {_dotted(cuda)}"
            release = _DRIVER_RELEASES.get(cuda[0])
            wanted = f"release {release} or later" if release else f"one for CUDA {cuda[0]}"
            fix = f"Update the NVIDIA driver to {wanted}."
            return Finding(Status.PROBLEM, "driver", detail, fix)
    return Finding(Status.OK, "driver", detail)


def _check_build(machine: Machine, require_gpu: bool) -> Finding:
    if machine.load_error:
        detail = f"the kernels do not load: {machine.load_error}"
        return Finding(Status.PROBLEM, "build", detail, f"Build them here. {INSTALL_ADVICE}")
    is_needed = require_gpu or any(gpu.capability >= _OLDEST_CARD for gpu in machine.gpus)
    lacking = Status.PROBLEM if is_needed else Status.NOTE
    fix = INSTALL_ADVICE if is_needed else None
    build = machine.build
    if build is None:
        return Finding(lacking, "build", "the kernels are not built", fix)
    detail = (
        f"CUDA {_dotted(build.cuda)}; architectures {', '.join(build.architectures)}; "
        f"families {', '.join(build.families)}"
    )
    if missing := [family for family in machine.families if family not in build.families]:
        return Finding(lacking, "build", f"{detail}; it lacks {', '.join(missing)}", fix)
    return Finding(Status.OK, "build", detail)


def _check_gpu(build: Build | None, gpu: Gpu) -> Finding:
    capability = _dotted(gpu.capability)
    detail = f"{gpu.name}, capability {capability}, {gpu.memory_bytes / 2**30:.0f} GiB"
    if gpu.capability < _OLDEST_CARD:
        detail += f": the kernels need {_dotted(_OLDEST_CARD)}, so stock PyTorch serves this card"
        return Finding(Status.NOTE, gpu.device, detail)
    if build and not _has_code_for(build, gpu.capability):
        fix = (
            "In the hpc_ops source folder, run "
            f'`TORCH_CUDA_ARCH_LIST="{capability}" pip install .`, or leave the variable unset '
            "to build for every supported card."
        )
        return Finding(Status.PROBLEM, gpu.device, f"{detail}: the build has no code for it", fix)
    return Finding(Status.OK, gpu.device, detail)


def _has_code_for(build: Build, capability: Version) -> bool:
    if capability == _HOPPER:  # its planners choose kernels that older PTX does not have
        return _dotted(_HOPPER) in build.architectures
    for entry in build.architectures:
        target = parse_version(entry.removesuffix("+PTX"))
        if target <= capability and (entry.endswith("+PTX") or target[0] == capability[0]):
            return True
    return False


def _explain_no_gpu(machine: Machine, require_gpu: bool) -> Finding:
    status = Status.PROBLEM if require_gpu else Status.NOTE
    outcome = "so every call takes the reference path (stock PyTorch)"
    if machine.driver and machine.driver.cards and not machine.gpus:
        detail = f"the driver has a card that torch cannot use, {outcome}"
        if machine.torch_error:
            detail += f". torch says: {machine.torch_error}"
        fix = "Fix torch or the driver, until torch.cuda.is_available() is true."
        return Finding(Status.PROBLEM, "cards", detail, fix)
    if machine.driver and machine.visible_devices is not None and not machine.gpus:
        detail = f"CUDA_VISIBLE_DEVICES={machine.visible_devices!r} shows no card, {outcome}"
        return Finding(status, "cards", detail, "Unset it, or set it to a card's index.")
    detail = f"no NVIDIA card of capability {_dotted(_OLDEST_CARD)} or later, {outcome}"
    advice = "Use a machine with such a card and its driver; in a container, pass the card in."
    return Finding(status, "cards", detail, advice if require_gpu else None)


def _dotted(version: Version) -> str:
    return f"{version[0]}.{version[1]}"
