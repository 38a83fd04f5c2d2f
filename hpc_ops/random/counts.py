"""Poisson counts."""

from typing import Any

import torch
from torch import Generator, Tensor

from hpc_ops.elementwise.mapping import Map
from hpc_ops.elementwise.philox import KEY_SCHEMA, check_key, draw_key
from hpc_ops.random.distributions import ALGORITHMS
from hpc_ops.runtime.errors import check_dtype
from hpc_ops.runtime.op import Gradient, Op
from hpc_ops.runtime.routing import FLOAT_DTYPES, public

_map = Map("random_poisson", is_random=True)


def _outputs(rates: Tensor, algorithm: str | None, key: Tensor | None, *_: int) -> Tensor:
    check_dtype("random.poisson", "input", rates, *FLOAT_DTYPES)
    check_key("random.poisson", key)
    return rates.new_empty(size=rates.shape)


def _reference(
    rates: Tensor, algorithm: str | None, key: Tensor | None, seed: int, offset: int
) -> Tensor:
    """The same distribution and a function of the key, but not the kernel's counts."""
    generator = Generator(rates.device).manual_seed(seed ^ offset if key is None else int(key[0]))
    return torch.poisson(rates.float(), generator).to(rates.dtype)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    return torch.zeros_like(grad), None, None, None, None


_poisson = Op(
    f"poisson(Tensor input, str? algorithm, {KEY_SCHEMA}) -> Tensor",
    outputs=_outputs,
    kernel=lambda counts, rates, algorithm, *key: _map(counts, (rates,), algorithm, key),
    reference=_reference,
    gradient=Gradient(lambda *_: None, _backward),
)


@public(torch.poisson, algorithms=ALGORITHMS)
def poisson(
    input: Tensor, generator: Generator | None = None, *, algorithm: str | None = None
) -> Tensor:
    """`torch.poisson`: a count for each rate."""
    return _poisson(input, algorithm, *draw_key("random.poisson", input, generator))
