"""Rotary embedding and its tables' gradients in stock torch, rounded once."""

import torch
from torch import Tensor


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _quarter_turn(x: Tensor, interleaved: bool) -> Tensor:
    """Each pair of channels (a, b) becomes (-b, a)."""
    half, dim = x.shape[-1] // 2, -1 if interleaved else -2
    first, second = x.reshape(*x.shape[:-1], *((half, 2) if interleaved else (2, half))).unbind(dim)
    return torch.stack([-second, first], dim).reshape(x.shape)


def rotate(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    transposed: bool = False,
    _: str | None = None,
) -> tuple[Tensor, Tensor]:
    cos, sin, rotated = cos.unsqueeze(-3), sin.unsqueeze(-3), cos.shape[-1]

    def turned(heads: Tensor) -> Tensor:
        x = _widened(heads.narrow(-1, 0, rotated))
        if transposed:
            x = x * cos - _quarter_turn(x * sin, interleaved)
        else:
            x = x * cos + _quarter_turn(x, interleaved) * sin
        x = x.to(heads.dtype)
        return x if rotated == heads.shape[-1] else heads.slice_scatter(x, -1, 0, rotated)

    return turned(q), turned(k)


def table_gradients(
    q: Tensor, k: Tensor, q_grad: Tensor, k_grad: Tensor, cos: Tensor, interleaved: bool
) -> tuple[Tensor, Tensor]:
    x, grad = (
        torch.cat([_widened(heads.narrow(-1, 0, cos.shape[-1])) for heads in pair], 1)
        for pair in ((q, k), (q_grad, k_grad))
    )

    def summed(terms: Tensor) -> Tensor:
        return terms.sum(1).sum_to_size(cos.shape).to(cos.dtype)

    return summed(grad * x), summed(grad * _quarter_turn(x, interleaved))
