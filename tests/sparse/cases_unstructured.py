"""Prepared matrices. test_unstructured.py has torch's own sparse tensors."""

import torch

from hpc_ops import sparse
from tests.contract import Call, Case
from tests.sparse.matrices import skewed_mask


def ours(values, dense, matrix, algorithm=None):
    return sparse.mm(matrix.with_values(values), dense, algorithm=algorithm)


def stock(values, dense, matrix):
    full = values.new_zeros(matrix.shape).index_put(tuple(matrix.indices()), values)
    return full @ dense


def case(name, rows, columns, *width, transposed=False, density=0.05, **options):
    def inputs(make):
        matrix = sparse.prepare(skewed_mask(rows, columns, density).to_sparse(), device=make.device)
        matrix = matrix.t() if transposed else matrix
        return Call(make(len(matrix.values)), make(matrix.shape[1], *width), matrix)

    return Case(name, inputs, ours, stock, **options)


HALF = (torch.bfloat16,)

CASES = [
    case("mm", 70, 90, 16, backend="inductor"),
    case("mm_vector", 300, 700),
    case("mm_transposed_odd", 90, 300, 7, transposed=True),
    case("mm_pairs", 50, 60, 70, dtypes=HALF),
    *(
        case(f"mm_tiles_{width}", 1200, 4500, width, density=0.01, large=True)
        for width in (1, 4, 24, 33, 520)
    ),
]
