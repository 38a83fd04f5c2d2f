import torch
import torch.nn.functional as F

from hpc_ops import quant
from tests.contract import Call, Case

M, N, K = 37, 136, 256


def scales(make, *shape):
    return (make(*shape, dtype=torch.float32).detach().abs() + 1) / 200


def int8_inputs(make):
    x, weight = (make.integers(-128, 128, rows, K, dtype=torch.int8) for rows in (M, N))
    zero_point = make.integers(-9, 9, M, 1, dtype=torch.int8)
    return Call(x, scales(make, M, 1), zero_point, weight, scales(make, N, 1), make(N))


def int8_linear(x, x_scale, zero_point, weight, scale, bias, **options):
    x = quant.QuantizedTensor(x, x_scale, zero_point, (1, 0), bias.dtype)
    return quant.linear(x, quant.QuantizedTensor(weight, scale, None, (1, 0)), bias, **options)


def stock_int8_linear(x, x_scale, zero_point, weight, scale, bias):
    x = (x.to(x_scale.dtype) - zero_point) * x_scale
    return F.linear(x.to(bias.dtype), (weight * scale).to(bias.dtype), bias)


def fp8_inputs(make):
    """Small whole numbers, which FP8 holds and its tensor cores add without rounding."""
    x, weight = (make.integers(-4, 5, rows, K, dtype=torch.int8) for rows in (M, N))
    return Call(x, scales(make, M, 2), weight, scales(make, 2, 2), make(N))


def fp8_linear(x, x_scale, weight, scale, bias, **options):
    x = quant.QuantizedTensor(x.to(torch.float8_e5m2), x_scale, None, (1, 128), bias.dtype)
    weight = quant.QuantizedTensor(weight.to(torch.float8_e4m3fn), scale, None, (128, 128))
    return quant.linear(x, weight, bias, **options)


def stock_fp8_linear(x, x_scale, weight, scale, bias):
    x = x * x_scale.repeat_interleave(128, 1)
    weight = weight * scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:N]
    return F.linear(x.to(bias.dtype), weight.to(bias.dtype), bias)


# Autocast has no say: the result has the dtype that the input was quantized from.
CASES = [
    Case("eight_bit_int8", int8_inputs, int8_linear, stock_int8_linear, skip=("autocast",)),
    # opcheck compares the inputs by arithmetic that torch lacks for FP8 on a GPU.
    Case(
        "eight_bit_fp8_blocks",
        fp8_inputs,
        fp8_linear,
        stock_fp8_linear,
        skip=("autocast", "opcheck"),
    ),
]
