"""Judges a result by the error that stock torch makes, so that no tolerance is a literal."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Results = Tensor | Sequence[Tensor | None] | None


def upcast(value: Any) -> Any:
    """A floating-point tensor as a new leaf in double precision; anything else as it is."""
    if not isinstance(value, Tensor) or not (value.is_floating_point() or value.is_complex()):
        return value
    dtype = torch.complex128 if value.is_complex() else torch.float64
    return value.detach().to(dtype, copy=True).requires_grad_(value.requires_grad)


def assert_accurate(actual: Results, stock: Results, exact: Results, name: str = "result") -> None:
    """Raises AssertionError unless `actual` is about as close to `exact` as `stock` is.

    `stock` comes from stock torch in the same dtype and `exact` from stock torch on `upcast`
    inputs; each is a tensor or a sequence of them. The largest error and the RMS error may each be
    twice stock's plus one rounding. NaN and inf must be where stock or the rounded exact result
    has them. Integers must be equal.
    """
    if isinstance(actual, Sequence) and isinstance(stock, Sequence) and isinstance(exact, Sequence):
        if len(actual) != len(stock):
            raise AssertionError(f"{name}: expected {len(stock)} values, got {len(actual)}")
        for index, triple in enumerate(zip(actual, stock, exact, strict=True)):
            assert_accurate(*triple, name=f"{name}[{index}]")
    elif isinstance(actual, Tensor) and isinstance(stock, Tensor) and isinstance(exact, Tensor):
        _assert_tensor(actual.detach(), stock.detach(), exact.detach().to(actual.device), name)
    elif not (actual is None and stock is None):
        raise AssertionError(
            f"{name}: expected {type(stock).__name__}, got {type(actual).__name__}"
        )


def _assert_tensor(actual: Tensor, stock: Tensor, exact: Tensor, name: str) -> None:
    if (actual.shape, actual.dtype) != (stock.shape, stock.dtype):
        raise AssertionError(
            f"{name}: expected {stock.dtype} {list(stock.shape)}, "
            f"got {actual.dtype} {list(actual.shape)}"
        )
    if actual.is_complex():
        actual, stock, exact = (
            torch.view_as_real(t.resolve_conj()) for t in (actual, stock, exact)
        )
    if not actual.is_floating_point():
        _assert_all(actual == exact, actual, exact, f"{name}: values differ")
    elif actual.numel():
        _assert_floats(actual, stock, exact, name)


def _assert_floats(actual: Tensor, stock: Tensor, exact: Tensor, name: str) -> None:
    info = torch.finfo(actual.dtype)
    rounded = exact.to(actual.dtype).double()
    actual, stock, exact = actual.double(), stock.double(), exact.double()
    # Stock can overflow on the way to a finite answer, so agreeing with either one is right.
    agrees = _same_kind(actual, stock) | _same_kind(actual, rounded)
    _assert_all(agrees, actual, stock, f"{name}: NaN or inf in other places than stock")

    ours, theirs, size = (
        t.nan_to_num(0.0, 0.0, 0.0).flatten() for t in (actual - exact, stock - exact, exact)
    )
    for label, order, count in (("largest", float("inf"), 1), ("RMS", 2, size.numel() ** 0.5)):
        error, stock_error, magnitude = (
            torch.linalg.vector_norm(t, order).item() / count for t in (ours, theirs, size)
        )
        allowed = 2 * stock_error + info.eps * max(magnitude, info.smallest_normal)
        if error > allowed:
            raise AssertionError(
                f"{name}: expected the {label} error to be at most {allowed:.3g} "
                f"(stock's is {stock_error:.3g}), got {error:.3g}"
            )


def _same_kind(a: Tensor, b: Tensor) -> Tensor:
    return (a.isfinite() & b.isfinite()) | (a.isnan() & b.isnan()) | (a == b)


def _assert_all(good: Tensor, actual: Tensor, expected: Tensor, problem: str) -> None:
    if not good.all():
        places = (~good).nonzero()
        first = tuple(places[0].tolist())
        raise AssertionError(
            f"{problem}: {len(places)} of {good.numel()} elements; at {list(first)} "
            f"expected {expected[first].item()}, got {actual[first].item()}"
        )
