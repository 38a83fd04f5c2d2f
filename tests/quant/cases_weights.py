"""Weight-only products. The contract runs every plan of a case, so all three kernels."""

import torch
import torch.nn.functional as F

from hpc_ops import quant
from hpc_ops.quant import reference
from tests.contract import HALVES, Call, Case

BLOCK = 1, 128


def layer(rows, n, k):
    def inputs(make):
        scale = (make(n, -(-k // BLOCK[1]), dtype=torch.float32).detach().abs() + 1) / 200
        codes = make.integers(0, 256, n, k // 2, dtype=torch.uint8)
        zero_point = make.integers(0, 16, *scale.shape, dtype=torch.int8)
        return Call(make(*rows, k), codes, scale, zero_point, make(n))

    return inputs


def linear(x, codes, scale, zero_point, bias, algorithm=None):
    weight = quant.QuantizedTensor(codes, scale, zero_point, BLOCK)
    return quant.linear(x, weight, bias, algorithm=algorithm)


def stock_linear(x, codes, scale, zero_point, bias):
    weight = reference.dequantize(codes, scale, zero_point, BLOCK, x.shape[-1], x.dtype)
    return F.linear(x, weight, bias)


CASES = [
    Case("weight_only_decode", layer((3,), 50, 1056), linear, stock_linear, dtypes=HALVES),
    Case("weight_only_prefill", layer((2, 150), 264, 416), linear, stock_linear, dtypes=HALVES[:1]),
]
