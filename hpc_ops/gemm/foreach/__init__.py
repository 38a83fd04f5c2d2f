"""`foreach_mm`: many products of different sizes in one launch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hpc_ops.gemm.foreach.op import check_lengths, products
from hpc_ops.gemm.foreach.planning import ALGORITHMS
from hpc_ops.runtime.errors import bad_argument
from hpc_ops.runtime.routing import public


def _stock(list_of_a: Sequence[Tensor], list_of_b: Sequence[Tensor]) -> list[Tensor]:
    lists = _as_list("list_of_a", list_of_a), _as_list("list_of_b", list_of_b)
    check_lengths(*lists)
    return [torch.mm(a, b) for a, b in zip(*lists, strict=True)]


@public(_stock, algorithms=ALGORITHMS, autocast="lower", takes_lists=True)
def foreach_mm(
    list_of_a: Sequence[Tensor], list_of_b: Sequence[Tensor], *, algorithm: str | None = None
) -> list[Tensor]:
    """`[a @ b for a, b in zip(list_of_a, list_of_b)]`, for matrices of any sizes and one dtype."""
    lists = _as_list("list_of_a", list_of_a), _as_list("list_of_b", list_of_b)
    check_lengths(*lists)
    return products(*lists, algorithm)


def _as_list(argument: str, matrices: Any) -> list[Tensor]:
    if not isinstance(matrices, list | tuple):
        kind = type(matrices).__name__
        raise bad_argument("foreach_mm", argument, "be a list or a tuple", kind, TypeError)
    for position, matrix in enumerate(matrices):
        if not isinstance(matrix, Tensor):
            item, kind = f"{argument}[{position}]", type(matrix).__name__
            raise bad_argument("foreach_mm", item, "be a tensor", kind, TypeError)
    return list(matrices)
