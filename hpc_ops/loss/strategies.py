"""What forward leaves for backward, and how many tokens have their logits in memory at once."""

import math

import torch

from hpc_ops.loss.problem import NAME, Problem
from hpc_ops.runtime.planner import unknown_algorithm
from hpc_ops.runtime.plans import Plan

_REASONS = {
    "recomputed": "forward keeps nothing; a backward pass computes the logits again",
    "early": "forward computes the gradients chunk by chunk, and backward scales them",
    "kept": "the logits are small enough to keep, as their own gradient",
}
ALGORITHMS = tuple(_REASONS)

# Each chunk reads and writes the weight's fp32 gradient, which this many rows of products hide.
_CHUNK_ROWS = 4096
_LEAST_CHUNK_BYTES, _MOST_CHUNK_BYTES = 2**26, 2**30
_TILE_ROWS = 128


def early_dtypes(dtype: torch.dtype) -> tuple[torch.dtype, ...]:
    """Of the gradients before they are scaled: wide for fp16's range, and for sums over chunks."""
    return torch.float32 if dtype == torch.float16 else dtype, torch.float32, torch.float64


def chunk_rows(problem: Problem) -> int:
    wanted = max(_CHUNK_ROWS, _LEAST_CHUNK_BYTES // _row_bytes(problem))
    # A chunk may also hold its rows of x's gradient in fp32.
    most = _MOST_CHUNK_BYTES // (_row_bytes(problem) + 4 * problem.x.shape[1])
    rows = max(min(wanted, most), 1)
    return rows - rows % _TILE_ROWS if rows > _TILE_ROWS else rows


def choose(problem: Problem, algorithm: str | None) -> str:
    """It decides the op's output shapes, and so is chosen outside the op."""
    if algorithm is not None:
        check(problem, algorithm)
    if not any(problem.wanted):
        return "recomputed"
    allowed = _allowed(problem)
    if "kept" in allowed and not _chunks_save_nothing(problem):
        allowed = allowed[:-1]
    return algorithm or allowed[-1]


def check(problem: Problem, algorithm: str) -> None:
    if algorithm not in (allowed := _allowed(problem)):
        raise unknown_algorithm(NAME, algorithm, (Plan(name, "") for name in allowed))


def plan(problem: Problem, algorithm: str) -> Plan:
    rows = (
        problem.x.shape[0] if algorithm == "kept" else min(problem.x.shape[0], chunk_rows(problem))
    )
    sums = _early_bytes(problem) if algorithm == "early" else 0
    return Plan(algorithm, _REASONS[algorithm], None, rows * _row_bytes(problem) + sums, op=NAME)


def rivals(problem: Problem) -> list[Plan]:
    """Those that would also run if every gradient were wanted."""
    names = _allowed(problem._replace(wanted=(True, True, True)))
    return [plan(problem, name) for name in reversed(names)]


def _allowed(problem: Problem) -> list[str]:
    names = ["recomputed"]
    # A sum over tokens can be scaled afterwards only if all of them have the same factor.
    if problem.reduction != "none" or not any(problem.wanted[1:]):
        names.append("early")
    # Backward scales x in place of the logits' gradient, which fp16 has not the range for.
    if problem.x.dtype != torch.float16:
        names.append("kept")
    return names


def _chunks_save_nothing(problem: Problem) -> bool:
    tokens = problem.x.shape[0]
    size = tokens * _row_bytes(problem)
    return (
        _is_certain(size <= _LEAST_CHUNK_BYTES)
        or (_is_certain(tokens <= _CHUNK_ROWS) and _is_certain(size <= _MOST_CHUNK_BYTES))
        or _is_certain(size <= _early_bytes(problem))
    )


def _is_certain(condition: bool) -> bool:
    """False where it depends on a dynamic size, since a branch would cause a recompilation."""
    if not torch.compiler.is_compiling():
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # It imports SymPy.

    return statically_known_true(condition)


def _row_bytes(problem: Problem) -> int:
    return math.prod(problem.weight.shape[:1]) * problem.x.dtype.itemsize


def _early_bytes(problem: Problem) -> int:
    pairs = zip(problem.gradient_shapes, early_dtypes(problem.x.dtype), strict=True)
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in pairs if shape is not None)
