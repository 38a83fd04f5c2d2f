"""What a family declares, and how the declarations are found."""

import importlib
import importlib.util
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

Function = Callable[..., Any]
Args = tuple[Any, ...]

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
PASSES = {False: "fwd", True: "fwd+bwd"}


@dataclass(frozen=True)
class Case:
    """One row of a table. docs/benchmarks.md describes each field."""

    name: str
    inputs: Callable[[], Args]
    ours: Function
    stock: Function
    peers: Mapping[str, Function] = field(default_factory=dict)
    target: float | None = None
    backward: bool = False
    flops: float = 0
    nbytes: float | None = None
    peak_scale: float = 1
    copies: int | None = None
    check: Callable[[list[Tensor], Args], None] | None = None
    upstream: Callable[[Args], list[Tensor]] | None = None
    clock: Literal["device", "wall", "host"] = "device"
    interface: Literal["eager", "compile", "graph"] = "eager"
    context: Callable[[], AbstractContextManager[Any]] = nullcontext


def randn(dtype: str, *shapes: tuple[int, ...], grad: bool = False) -> Callable[[], Args]:
    """Inputs for a case: one normal tensor of each shape."""
    return lambda: tuple(torch.randn(s, dtype=DTYPES[dtype], requires_grad=grad) for s in shapes)


def liger(module: str, function: str, *constants: Any) -> dict[str, Function]:
    """One of Liger's autograd functions as a peer, or no peer where Liger cannot run."""
    if not (importlib.util.find_spec("liger_kernel") and torch.cuda.is_available()):
        return {}

    def call(*inputs: Tensor) -> Any:
        # Imported on use: it takes seconds, and a broken install should fail this peer alone.
        ops = importlib.import_module(f"liger_kernel.ops.{module}")
        return getattr(ops, function).apply(*inputs, *constants)

    return {"liger": call}


def families() -> list[str]:
    """The names of the modules beside the runner."""
    return sorted(path.stem for path in Path(__file__).parents[1].glob("[!_]*.py"))


def cases_of(family: str, untuned: bool) -> list[Case]:
    """A family's CASES, or its optional UNTUNED."""
    module = importlib.import_module(f"benchmarks.{family}")
    return getattr(module, "UNTUNED", []) if untuned else module.CASES
