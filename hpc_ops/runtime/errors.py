"""The package's exceptions, and the one wording for a bad argument."""

from collections.abc import Collection

from torch import Tensor, dtype


class StrictError(RuntimeError):
    """Under `strict`, a call on CUDA tensors would not have run on hpc_ops's own kernels."""


class KernelsNotBuiltError(RuntimeError):
    """A CUDA tensor met an installation that lacks the kernel for it."""


class SettingsError(ValueError):
    """A setting, from code, a variable or the config file, is misspelt or has a bad value."""


class TuningFileError(RuntimeError):
    """The file of tuned plans is damaged, of a newer version, or cannot be written."""

    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(problem, fix)
        self.problem, self.fix = problem, fix

    def __str__(self) -> str:
        return f"hpc_ops: tuning file {self.problem}. {self.fix}"


def bad_argument(
    op: str, argument: str, expected: object, got: object, kind: type[Exception] = RuntimeError
) -> Exception:
    """The error to raise. `kind` is what torch raises for the same mistake."""
    return kind(f"hpc_ops.{op}: expected `{argument}` to {expected}, got {got}")


def check_dtype(op: str, argument: str, tensor: Tensor, *allowed: dtype) -> None:
    if tensor.dtype not in allowed:
        names = " or ".join(map(str, dict.fromkeys(allowed)))
        raise bad_argument(op, argument, f"have dtype {names}", tensor.dtype)


def check_shape(op: str, argument: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise bad_argument(op, argument, f"have shape {list(shape)}", list(tensor.shape))


def check_broadcasts(op: str, argument: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    own = tensor.shape
    fits = len(own) <= len(shape)
    for back in range(-len(own), 0):
        fits = fits and (own[back] == shape[back] or own[back] == 1)
    if not fits:
        raise bad_argument(op, argument, f"broadcast to {list(shape)}", list(own))


def check_choice(op: str, argument: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        listed = ", ".join(repr(choice) for choice in choices)
        raise bad_argument(op, argument, f"be one of {listed}", repr(value), ValueError)
