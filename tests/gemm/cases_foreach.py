"""Lists of products. Sides that are multiples of 8 let the copy engine read a 16-bit factor."""

import torch

import hpc_ops
from tests.contract import HALVES, Call, Case


def stock_foreach_mm(list_of_a, list_of_b):
    return [torch.mm(a, b) for a, b in zip(list_of_a, list_of_b, strict=True)]


def factors(*sizes):
    return lambda make: Call([make(m, k) for m, _, k in sizes], [make(k, n) for _, n, k in sizes])


def _partly_frozen(make):
    list_of_a = [make(9, 24), make(8, 16).detach(), make(3, 5).detach()]
    return Call(list_of_a, [make(24, 8).detach(), make(40, 16).mT, make(5, 2).detach()])


def _case(name, inputs, **options):
    return Case(f"foreach_mm_{name}", inputs, hpc_ops.foreach_mm, stock_foreach_mm, **options)


CASES = [
    _case("mixed", factors((5, 7, 9), (72, 136, 40), (67, 1, 130)), backend="inductor"),
    _case("aligned", factors((136, 264, 72), (8, 24, 200)), dtypes=HALVES),
    _case("empty_matrices", factors((0, 8, 8), (5, 8, 0), (3, 4, 6)), dtypes=(torch.float16,)),
    _case("partly_frozen", _partly_frozen, dtypes=(torch.bfloat16,)),
]
