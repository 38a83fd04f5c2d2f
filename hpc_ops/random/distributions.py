"""Distributions that fill a tensor, taking one random word for each element."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Generator, Tensor

from hpc_ops.elementwise.conversion import check_in_range
from hpc_ops.elementwise.in_place import MutatingOp, check_distinct
from hpc_ops.elementwise.mapping import Map
from hpc_ops.elementwise.orders import dense_strides, memory_order
from hpc_ops.elementwise.philox import KEY_SCHEMA, check_key, draw_key, random_words
from hpc_ops.runtime.errors import bad_argument, check_dtype
from hpc_ops.runtime.routing import FLOAT_DTYPES, public

ALGORITHMS = ("strided",)
_WORD_DTYPES = (torch.int32, torch.uint32)


def _sampler(
    name: str,
    parameters: tuple[str, ...],
    sample: Callable[..., Tensor],
    check: Callable[..., None] = lambda _: None,
    dtypes: tuple[torch.dtype, ...] = FLOAT_DTYPES,
) -> Callable[..., Tensor]:
    """`sample(words, dtype, *parameters)` is the kernel in stock torch, on flat words."""
    op, kernel = f"random.{name}_", Map(f"random_{name}", is_random=True)

    def check_all(x: Tensor, algorithm: str | None, key: Tensor | None, *rest: Any) -> None:
        check_dtype(op, "input", x, *dtypes)
        check_distinct(op, x)
        check_key(op, key)
        check(x.dtype, *rest[2:])

    def reference(x: Tensor, algorithm: str | None, *rest: Any) -> Tensor:
        # Normal values come in pairs.
        words = random_words(x.new_empty(x.numel() + x.numel() % 2), [0], rest[:3])
        strides = dense_strides(x.shape, memory_order(x.stride()))
        return sample(words, x.dtype, *rest[3:]).as_strided(x.shape, strides)

    floats = "".join(f", float {parameter}" for parameter in parameters)
    mutate = MutatingOp(
        f"{name}_(Tensor(a!) input, str? algorithm, {KEY_SCHEMA}{floats}) -> ()",
        check=check_all,
        kernel=lambda x, algorithm, *rest: kernel(x, (), algorithm, rest[:3], *rest[3:]),
        reference=reference,
    )

    def fill(
        x: Tensor, generator: Generator | None, algorithm: str | None, *values: float
    ) -> Tensor:
        return mutate.overwrite(op, x, algorithm, *draw_key(op, x, generator), *values)

    return fill


def _unit_interval(words: Tensor) -> Tensor:
    return (words.double() + 0.5) / 2**32


def _sample_uniform(words: Tensor, dtype: torch.dtype, low: float, high: float) -> Tensor:
    bounds = torch.tensor([low, high], device=words.device).to(dtype)
    values = torch.lerp(*bounds.double(), _unit_interval(words)).to(dtype)  # type: ignore[call-overload]
    return torch.where(values < bounds[1], values, bounds[0])


def _sample_normal(words: Tensor, dtype: torch.dtype, mean: float, std: float) -> Tensor:
    radius = (-2 * _unit_interval(words[0::2]).log()).sqrt()
    angle = words[1::2].double() * (math.pi / 2**31)
    return (torch.view_as_real(torch.polar(radius, angle)).flatten() * std + mean).to(dtype)


def _sample_log_normal(words: Tensor, dtype: torch.dtype, mean: float, std: float) -> Tensor:
    return _sample_normal(words, torch.float64, mean, std).exp().to(dtype)


def _check_uniform(dtype: torch.dtype, low: float, high: float) -> None:
    if not -math.inf < low <= high < math.inf:
        expected = f"be finite and no less than a finite `from`, which is {low}"
        raise bad_argument("random.uniform_", "to", expected, high)
    for name, value in (("from", low), ("to", high), ("to - from", high - low)):
        check_in_range("random.uniform_", name, value, dtype)


def _check_normal(dtype: torch.dtype, mean: float, std: float) -> None:
    if not std >= 0:
        raise bad_argument("random.normal_", "std", "be at least 0", std)


def _check_log_normal(dtype: torch.dtype, mean: float, std: float) -> None:
    if not std > 0:
        raise bad_argument("random.log_normal_", "std", "be above 0", std)


_bits = _sampler("bits", (), lambda words, dtype: words.to(dtype), dtypes=_WORD_DTYPES)
_uniform = _sampler("uniform", ("low", "high"), _sample_uniform, _check_uniform)
_normal = _sampler("normal", ("mean", "std"), _sample_normal, _check_normal)
_log_normal = _sampler("log_normal", ("mean", "std"), _sample_log_normal, _check_log_normal)


def _stock_bits(input: Tensor, *, generator: Generator | None = None) -> Tensor:
    if input.is_floating_point() or input.is_complex() or input.dtype == torch.bool:
        raise bad_argument("random.bits_", "input", "have an integer dtype", input.dtype)
    wide = torch.empty_like(input, dtype=torch.int64)
    return input.copy_(wide.random_(-(2**63), None, generator=generator))


@public(_stock_bits, algorithms=ALGORITHMS, dtypes=_WORD_DTYPES)
def bits_(
    input: Tensor, *, generator: Generator | None = None, algorithm: str | None = None
) -> Tensor:
    """Fills an integer tensor with random bits. The kernel takes int32 and uint32."""
    return _bits(input, generator, algorithm)


def _stock_uniform(
    input: Tensor, *bounds: float, generator: Generator | None = None, **named: float
) -> Tensor:
    return input.uniform_(*_bounds(*bounds, **named), generator=generator)


def _bounds(from_: float = 0.0, to: float = 1.0, **named: float) -> tuple[float, float]:
    for name in named:
        if name != "from":
            raise TypeError(f"hpc_ops.random.uniform_: unexpected keyword argument {name!r}")
    return float(named.get("from", from_)), float(to)


@public(_stock_uniform, algorithms=ALGORITHMS)
def uniform_(
    input: Tensor,
    from_: float = 0.0,
    to: float = 1.0,
    *,
    generator: Generator | None = None,
    algorithm: str | None = None,
    **named: float,
) -> Tensor:
    """`Tensor.uniform_`: values in [from, to). Torch's keyword `from` is accepted too."""
    return _uniform(input, generator, algorithm, *_bounds(from_, to, **named))


def _stock_normal(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return input.normal_(*args, **kwargs)


@public(_stock_normal, algorithms=ALGORITHMS)
def normal_(
    input: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    *,
    generator: Generator | None = None,
    algorithm: str | None = None,
) -> Tensor:
    """`Tensor.normal_`."""
    return _normal(input, generator, algorithm, float(mean), float(std))


def _stock_log_normal(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return input.log_normal_(*args, **kwargs)


@public(_stock_log_normal, algorithms=ALGORITHMS)
def log_normal_(
    input: Tensor,
    mean: float = 1.0,
    std: float = 2.0,
    *,
    generator: Generator | None = None,
    algorithm: str | None = None,
) -> Tensor:
    """`Tensor.log_normal_`: `mean` and `std` are those of the values' logarithms."""
    return _log_normal(input, generator, algorithm, float(mean), float(std))
