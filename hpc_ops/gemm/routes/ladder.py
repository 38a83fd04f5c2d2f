"""The first steps of the optimisation ladder. Each runs only when `algorithm=` names it."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from hpc_ops.gemm.problem import Offer, Problem, Product
from hpc_ops.runtime.activations import ACTIVATIONS
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import DTYPE_CODES
from hpc_ops.runtime.library import launch
from hpc_ops.runtime.plans import Plan

# In the order of `Step` in csrc/gemm/ladder/ladder.h.
_IDEAS = {
    "naive": "a thread for each element",
    "coalesced": "a warp reads neighbouring addresses",
    "tiled": "a block shares tiles of the factors",
    "double_buffer": "the next tiles load while these are multiplied",
    "register_tiled": "a thread holds 8 x 8 sums",
    "wmma": "tensor cores, through the warp-level interface",
    "mma": "the tensor cores' own instructions, on larger tiles",
}
STEPS = tuple(_IDEAS)


class StepLaunch(NamedTuple):
    step: int

    def __str__(self) -> str:
        return f"step{self.step + 1}"

    def run(self, device: int, product: Product) -> None:
        out, kept, x, weight, bias, residual, alpha, beta, activation = product
        *batches, n, k = weight.shape
        batch = math.prod(batches)
        m = out.numel() // (batch * n)
        # The kernels have one dtype, so 16-bit factors of an fp32 output are widened.
        operands = (
            _strided(x.to(out.dtype), batch, m, k),
            _strided(weight.to(out.dtype), batch, n, k),
            _strided(None if bias is None else bias.expand(batch, m, n), batch, m, n),
            _strided(residual, batch, m, n),
        )
        kinds = ACTIVATIONS[activation].code, DTYPE_CODES[out.dtype]
        size = batch, m, n, k
        launch("gemm_ladder", device, *operands, out, kept, alpha, beta, *kinds, size, self.step)


def _strided(tensor: Tensor | None, *shape: int) -> tuple[Tensor | int | None, ...]:
    """Fills a `Strided` of csrc/gemm/ladder/ladder.h."""
    if tensor is None:
        return None, 0, 0, 0
    matrices = tensor.reshape(shape)
    return matrices, *matrices.stride()


def offers(card: Card, problem: Problem) -> Iterator[Offer]:
    batch, m, n, k = problem.size
    widened = 0 if problem.dtype == problem.out_dtype else 4 * batch * (m + n) * k
    for step, name in reversed(list(enumerate(STEPS))):
        yield Offer(math.inf, Plan(name, _IDEAS[name], StepLaunch(step), widened, on_request=True))
