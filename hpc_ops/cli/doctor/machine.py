"""Collects the facts about this machine and installation, without judging them."""

import ctypes
import os
import sys
import warnings
from types import FunctionType
from typing import NamedTuple

import torch

from hpc_ops.runtime import library
from hpc_ops.runtime.errors import KernelsNotBuiltError

Version = tuple[int, int]


class Gpu(NamedTuple):
    device: str
    name: str
    capability: Version
    memory_bytes: int


class Driver(NamedTuple):
    # The newest CUDA that it supports.
    cuda: Version
    # The cards that it shows this process, whether or not torch can use them.
    cards: int
    # Why it did not start, unless the reason is that there is no card.
    error: str | None = None


class Build(NamedTuple):
    # As in "8.0", or "9.0+PTX" for PTX alone.
    architectures: tuple[str, ...]
    families: tuple[str, ...]
    cuda: Version


class Machine(NamedTuple):
    torch_version: str
    # None for a CPU or ROCm build of torch.
    torch_cuda: Version | None
    driver: Driver | None
    gpus: tuple[Gpu, ...]
    # What torch said when it could not use the cards.
    torch_error: str | None
    visible_devices: str | None
    build: Build | None
    # Why an extension that is there did not load.
    load_error: str | None
    # The families that the Python package has functions for.
    families: tuple[str, ...]


def inspect_machine() -> Machine:
    gpus, torch_error = _gpus()
    build, load_error = _build()
    return Machine(
        torch_version=str(torch.__version__),
        torch_cuda=parse_version(torch.version.cuda) if torch.version.cuda else None,
        driver=_driver(),
        gpus=gpus,
        torch_error=torch_error,
        visible_devices=os.environ.get("CUDA_VISIBLE_DEVICES"),
        build=build,
        load_error=load_error,
        families=_families(),
    )


def parse_version(text: str) -> Version:
    major, minor = text.split(".")[:2]
    return int(major), int(minor)


def _cuda_version(number: int) -> Version:
    return number // 1000, number % 1000 // 10


def _driver() -> Driver | None:
    """Asks the driver itself, since a torch that does not match it sees nothing."""
    no_device = 100
    try:
        cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    version, count, message = ctypes.c_int(), ctypes.c_int(), ctypes.c_char_p()
    cuda.cuDriverGetVersion(ctypes.byref(version))
    status = cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
    error = None
    if status not in (0, no_device):
        cuda.cuGetErrorString(status, ctypes.byref(message))
        error = message.value.decode() if message.value else f"error {status}"
    return Driver(_cuda_version(version.value), count.value, error)


def _gpus() -> tuple[tuple[Gpu, ...], str | None]:
    if torch.version.cuda is None:
        return (), None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            count = torch.cuda.device_count() if torch.cuda.is_available() else 0
            cards = [torch.cuda.get_device_properties(index) for index in range(count)]
        except RuntimeError as error:
            return (), str(error)
    gpus = tuple(
        Gpu(f"cuda:{i}", c.name, (c.major, c.minor), c.total_memory) for i, c in enumerate(cards)
    )
    return gpus, str(caught[0].message) if caught and not gpus else None


def _build() -> tuple[Build | None, str | None]:
    try:
        built = library.extension()
    except KernelsNotBuiltError as error:
        cause = error.__context__
        return None, None if isinstance(cause, ModuleNotFoundError) else str(cause)
    architectures, families = tuple(built.architectures.split()), tuple(built.families.split())
    return Build(architectures, families, _cuda_version(built.cuda_version)), None


def _families() -> tuple[str, ...]:
    """The subpackages that define routed functions: each has a folder of kernels of its name."""
    modules = [module for name, module in sys.modules.items() if name.startswith("hpc_ops.")]
    members = (member for module in modules for member in vars(module).values())
    routed = (m for m in members if isinstance(m, FunctionType) and hasattr(m, "algorithms"))
    return tuple(sorted({function.__module__.split(".")[1] for function in routed}))
