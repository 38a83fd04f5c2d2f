"""The compiled extension: loading it on first use, and calling its launchers."""

import importlib
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

import torch

from hpc_ops.runtime.errors import KernelsNotBuiltError

INSTALL_ADVICE = (
    "In the hpc_ops source folder, with a CUDA build of torch installed and with "
    "HPC_OPS_BUILD_KERNELS, HPC_OPS_BUILD_FAMILIES and TORCH_CUDA_ARCH_LIST unset, run "
    "`pip install .` (or `make build` to work in the checkout)."
)


@cache
def extension() -> ModuleType:
    try:
        return importlib.import_module("hpc_ops._C")
    except ImportError as error:
        message = f"hpc_ops: the CUDA kernels are not installed ({error}). {INSTALL_ADVICE}"
        raise KernelsNotBuiltError(message) from None


@cache
def _launcher(name: str) -> Callable[..., Any]:
    built = extension()
    launcher: Callable[..., Any] | None = getattr(built, name, None)
    if launcher is None:
        raise KernelsNotBuiltError(
            f"hpc_ops: the kernel `{name}` is not in this build (families: {built.families}; "
            f"architectures: {built.architectures}). {INSTALL_ADVICE}"
        )
    return launcher


def launch(name: str, device: int, *fields: object) -> Any:
    """Runs a launcher on the device's current stream.

    `fields` fill the launcher's C++ parameter struct in order: a tensor or None for a pointer, a
    tuple for a nested struct, a list for a vector. The caller answers for their types and sizes.
    """
    return _launcher(name)(device, torch._C._cuda_getCurrentRawStream(device), fields)
