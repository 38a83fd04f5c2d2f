from functools import partial

import torch
import torch.nn.functional as F

from hpc_ops import quant
from tests.contract import FLOATS, Call, Case
from tests.quant.formula import relative_error, rounded, straight_through

BF16 = (torch.bfloat16,)
VALUES_ONLY = ("layouts", "memory", "opcheck", "autocast", "graph", "stream", "determinism")


def round_trip(x, *request):
    return quant.quantize(x, *request).dequantize()


def stock_round_trip(x, *request):
    return rounded(x, *request).to(x.dtype)


def both_ways(x, *request):
    return tuple(each.dequantize() for each in quant.quantize_with_transpose(x, *request))


def stock_both_ways(x, *request):
    return stock_round_trip(x, *request), stock_round_trip(x.T, *request)


def conversion(name, shape, request, ours=round_trip, stock=stock_round_trip, **options):
    trains = ours is quant.fake_quantize

    def inputs(make):
        return Call(make(*shape) if trains else make(*shape).detach(), *request)

    return Case(f"quantize_{name}", inputs, ours, stock, same_strides=False, **options)


def normed(x, residual, weight):
    quantized, total = quant.add_rms_norm(x, residual, weight, 1e-5)
    return quantized.dequantize(torch.float32), total


def gated(gate, up):
    return quant.swiglu(gate, up).dequantize(torch.float32)


def assert_within_half_a_step(values, exact, dtype):
    largest = exact.abs().amax(-1, keepdim=True)
    assert ((values - exact).abs() <= largest * (0.5 / 127 + 4 * torch.finfo(dtype).eps)).all()


def holds_for_norm(result, x, residual, weight):
    assert torch.equal(result[1], x + residual)
    exact = F.rms_norm(result[1].double(), weight.shape, weight.double(), 1e-5)
    assert_within_half_a_step(result[0], exact, x.dtype)


def holds_for_gate(result, gate, up):
    assert_within_half_a_step(result, F.silu(gate.double()) * up.double(), gate.dtype)


def frozen(*shapes):
    return lambda make: Call(*(make(*shape).detach() for shape in shapes))


def layer(make, rows=(3, 7), n=50, k=72, **options):
    """INT8 codes in groups of 24, which no specialist takes."""
    scale = (make(n, k // 24, dtype=torch.float32).detach().abs() + 1) / 2000
    codes = make.integers(-128, 128, n, k, dtype=torch.int8)
    zero_point = make.integers(-9, 9, *scale.shape, dtype=torch.int8)
    return Call(make(*rows, k), codes, scale, zero_point, make(n), **options)


def linear(x, codes, scale, zero_point, bias, **options):
    return quant.linear(
        x, quant.QuantizedTensor(codes, scale, zero_point, (1, 24)), bias, **options
    )


def stock_linear(x, codes, scale, zero_point, bias, activation=None):
    weight = (codes.unflatten(1, (-1, 24)).to(scale.dtype) - zero_point[..., None]) * scale[
        ..., None
    ]
    out = F.linear(x, weight.flatten(1).to(x.dtype), bias)
    return F.gelu(out) if activation else out


def holds_for_fp8(result, x, weight, bias, scaling):
    """e4m3 rounds by 2.7% (RMS) and e5m2 by twice that, and a product has two such factors."""
    grad = torch.randn(result.shape, device=x.device).to(result.dtype)
    wide = [t.detach().double().requires_grad_() for t in (x, weight, bias)]
    exact = F.linear(*wide)
    assert relative_error(result, exact) < 0.05
    ours = torch.autograd.grad(result, (x, weight, bias), grad, retain_graph=True)
    for actual, expected in zip(ours, torch.autograd.grad(exact, wide, grad.double()), strict=True):
        assert relative_error(actual, expected) < (0.08 if scaling == "tensor" else 0.05)


def fp8(scaling, **options):
    def inputs(make):
        return Call(make(2, 72, 136), make(144, 136), make(144), scaling=scaling)

    def ours(x, weight, bias, scaling):
        return quant.fp8_linear(x, weight, bias, scaling=scaling)

    return Case(f"fp8_linear_{scaling}", inputs, ours, holds=holds_for_fp8, dtypes=BF16, **options)


CASES = [
    conversion("rows", (2, 5, 200), ("int8", "row"), dtypes=FLOATS),
    conversion("groups", (9, 77), ("int4", 32, False), dtypes=BF16),
    conversion("blocks", (140, 150), ("fp8", (128, 128)), dtypes=BF16, skip=VALUES_ONLY),
    conversion("both_ways", (133, 40), ("int8", "tensor"), both_ways, stock_both_ways),
    conversion("faked", (7, 96), ("int4", 32), quant.fake_quantize, straight_through),
    Case("quantized_norm", frozen((3, 5, 136), (3, 5, 136), (136,)), normed, holds=holds_for_norm),
    Case("quantized_swiglu", frozen((9, 300), (9, 300)), gated, holds=holds_for_gate),
    Case("quantized_linear", layer, linear, stock_linear),
    Case(
        "quantized_linear_gelu",
        partial(layer, rows=(), activation="gelu"),
        linear,
        stock_linear,
        dtypes=BF16,
        skip=VALUES_ONLY,
    ),
    # opcheck's test of schemas cannot compare FP8 tensors.
    fp8("row", skip=("opcheck",)),
    fp8("tensor", skip=(*VALUES_ONLY, "compile")),
    fp8("block", skip=(*VALUES_ONLY, "compile")),
]
