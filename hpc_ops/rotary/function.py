"""`rope`."""

import torch
from torch import Tensor

from hpc_ops.rotary.ops import Pair, check_operands, rotation
from hpc_ops.rotary.planning import ALGORITHMS
from hpc_ops.rotary.reference import rotate
from hpc_ops.runtime.errors import bad_argument
from hpc_ops.runtime.routing import public


def _check_floating(name: str, tensor: Tensor) -> None:
    if not tensor.is_floating_point():
        raise bad_argument("rope", name, "have a floating-point dtype", tensor.dtype)


def _stock(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Pair:
    check_operands(q, k, cos, sin)
    _check_floating("q", q)
    _check_floating("cos", cos)
    return rotate(q, k, cos, sin, interleaved)


@public(_stock, algorithms=ALGORITHMS)
def rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    algorithm: str | None = None,
) -> Pair:
    """Rotary position embedding: `x * cos + rotate_half(x) * sin`, for `q` and for `k`.

    They are [B, H, S, D], each with its own H. `cos` and `sin` are [S, R] or [B, S, R], with an
    entry for each of the first R channels; the others are copied. Channel i turns with i + R / 2,
    or 2i with 2i + 1 if `interleaved`. The results have the inputs' dtype and dimension order.
    """
    if cos.dtype != q.dtype and cos.dtype != torch.float32:
        check_operands(q, k, cos, sin)
        _check_floating("cos", cos)
        cos, sin = cos.float(), sin.float()
    outputs: Pair = rotation(q, k, cos, sin, bool(interleaved), False, algorithm)
    return outputs
