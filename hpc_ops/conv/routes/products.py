"""Dense products, for the routes that turn a convolution into one."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from hpc_ops.gemm import planning
from hpc_ops.gemm.problem import Offer
from hpc_ops.runtime.cards import Card


class Matrix(NamedTuple):
    """A dense, aligned tensor seen as a matrix, or as a batch of them."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def dense(cls, batch: int, rows: int, columns: int, *, shared: bool = False) -> "Matrix":
        if batch == 1:
            return cls((rows, columns), (columns, 1))
        return cls((batch, rows, columns), (0 if shared else rows * columns, columns, 1))

    @property
    def transposed(self) -> "Matrix":
        return Matrix(*((*sizes[:-2], sizes[-1], sizes[-2]) for sizes in self))

    def of(self, tensor: Tensor) -> Tensor:
        return tensor.as_strided(self.shape, self.strides)


@lru_cache(256)
def best_products(
    card: Card,
    left: Matrix,
    right: Matrix,
    addend: Matrix | None,
    dtype: torch.dtype,
    out_dtype: torch.dtype,
    tf32: bool,
    biased: bool,
    activated: bool,
) -> list[Offer]:
    """Our own plans for `left @ right.mT`, best first. cuBLAS would follow another TF32 switch."""
    placed = (*left, True), (*right, True), None if addend is None else (*addend, True)
    offers = planning.ranked_offers(card, *placed, dtype, out_dtype, tf32, biased, activated)
    return [offer for offer in offers if not (offer.plan.vendor or offer.plan.on_request)]
