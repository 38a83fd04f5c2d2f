"""Products with unstructured sparse matrices, beside cuSPARSE."""

from collections.abc import Callable
from functools import lru_cache, partial

import torch
from torch import Tensor

from benchmarks.runner.case import DTYPES, Args, Case
from hpc_ops import sparse
from hpc_ops.profiling.accuracy import assert_accurate

_DEGREE = 16
_CHECKED_COLUMNS = 4


def _uniform(side: int) -> Tensor:
    return torch.randint(side, (2, side * _DEGREE))


def _power_law(side: int) -> Tensor:
    """The number of entries falls with the rank of a row or column, which are then shuffled."""
    ranks = (torch.rand(2, side * _DEGREE, dtype=torch.float64) ** 3 * side).long()
    return torch.stack([torch.randperm(side)[each] for each in ranks])


def _banded(side: int) -> Tensor:
    rows = torch.arange(side).repeat_interleave(_DEGREE)
    offsets = torch.arange(_DEGREE).repeat(side) - _DEGREE // 2
    return torch.stack([rows, (rows + offsets) % side])


def _blocks(side: int) -> Tensor:
    """Dense blocks of 8 x 8 at random places."""
    corners = 8 * torch.randint(side // 8, (2, side * _DEGREE // 64, 1))
    return (corners + torch.cartesian_prod(*[torch.arange(8)] * 2).T[:, None]).flatten(1)


PATTERNS: dict[str, Callable[[int], Tensor]] = {
    "uniform": _uniform,
    "power-law": _power_law,
    "banded": _banded,
    "blocks": _blocks,
}


@lru_cache(1)
def operands(pattern: str, side: int, dtype: str) -> tuple[sparse.SparseMatrix, Tensor, Tensor]:
    """One matrix: prepared, and as torch's CSR with 32-bit and 64-bit indices."""
    places = PATTERNS[pattern](side)
    values = torch.randn(places.shape[1], dtype=DTYPES[dtype])
    coo = torch.sparse_coo_tensor(places, values, (side, side), check_invariants=False)
    prepared = sparse.prepare(coo)
    narrow = prepared.to_csr()
    wide = narrow.crow_indices().long(), narrow.col_indices().long(), narrow.values()
    return prepared, narrow, torch.sparse_csr_tensor(*wide, narrow.shape, check_invariants=False)


def _check(transposed: bool, results: list[Tensor], args: Args) -> None:
    _, narrow, _, dense = args
    matrix = narrow.t() if transposed else narrow
    out, dense = (t.view(len(t), -1)[:, :_CHECKED_COLUMNS] for t in (results[0], dense))
    exact = matrix.double() @ dense.double().contiguous()
    assert_accurate(out, (matrix.float() @ dense.float().contiguous()).to(out.dtype), exact)


def product(
    pattern: str,
    width: int,
    target: float | None = None,
    power: int = 20,
    dtype: str = "fp32",
    prepared: bool = True,
    transposed: bool = False,
) -> Case:
    side, itemsize = 2**power, DTYPES[dtype].itemsize

    def inputs() -> Args:
        shape = (side, width) if width > 1 else (side,)
        return *operands(pattern, side, dtype), torch.randn(shape, dtype=DTYPES[dtype])

    def through(multiply: Callable[..., Tensor], position: int) -> Callable[..., Tensor]:
        return lambda *args: multiply(args[position].t() if transposed else args[position], args[3])

    name = f"{'spmm' if width > 1 else 'spmv'} {dtype} {pattern} n=2^{power}"
    return Case(
        name
        + f" cols{width}" * (width > 1)
        + " unprepared" * (not prepared)
        + " transposed" * transposed,
        inputs,
        through(sparse.mm, 0 if prepared else 1),
        through(torch.matmul, 2),
        peers={"cusparse(int32)": through(torch.matmul, 1)},
        target=target,
        nbytes=side * (_DEGREE * (4 + itemsize) + 4 + 2 * width * itemsize),
        copies=1,
        check=partial(_check, transposed),
    )


def preparation(pattern: str) -> Case:
    """Beside torch's change of layout, which likewise sorts the entries."""

    def check(results: list[Tensor], args: Args) -> None:
        assert torch.equal(results[0], args[0].values())

    return Case(
        f"prepare fp32 {pattern} n=2^20",
        lambda: operands(pattern, 2**20, "fp32")[1:2],
        lambda matrix: sparse.prepare(matrix).values,
        lambda matrix: matrix.to_sparse_csc(),
        check=check,
        clock="wall",
    )


CASES = [
    product(pattern, width, target)
    for pattern, vector_target in (("uniform", 1.15), ("power-law", 1.2))
    for width, target in ((1, vector_target), (16, 3), (128, 1.15))
]

UNTUNED = [
    *(product(pattern, width) for pattern in ("banded", "blocks") for width in (1, 16, 128)),
    *(product("uniform", width, prepared=False) for width in (1, 16)),
    *(
        product("uniform", width, prepared=prepared, transposed=True)
        for width in (1, 16)
        for prepared in (True, False)
    ),
    preparation("uniform"),
    *(product("power-law", width, power=14) for width in (1, 7, 64)),
    *(product("power-law", width, power=17, dtype="bf16") for width in (1, 64, 300)),
]
