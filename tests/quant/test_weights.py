"""Products of a 16-bit input and a quantized weight, on every kernel that can take them."""

import functools
import itertools
import random

import pytest
import torch
import torch.nn.functional as F

import hpc_ops
from hpc_ops import quant
from hpc_ops.profiling.accuracy import assert_accurate
from hpc_ops.quant import reference
from hpc_ops.quant.formats import FORMATS, INT4, INT8, padding_of, scale_shape, stored_width
from hpc_ops.quant.planning import planner
from hpc_ops.quant.problem import Factor, Problem
from hpc_ops.quant.routes import weights
from hpc_ops.runtime.activations import ACTIVATIONS
from tests.contract import HALVES
from tests.contract.planning import A100, H100, assert_plans_fit
from tests.quant.products import assert_all_equal, in_fp64, results_of

BF16, FP32 = torch.bfloat16, torch.float32
# The format, the block, and whether there are zero points.
SCHEMES = {
    "int4": ("int4", (1, 128), False),
    "int4_fine": ("int4", (1, 32), True),
    "int4_blocks": ("int4", (3, 256), True),
    "int8_row": ("int8", (1, 0), True),
    "int8_fine": ("int8", (1, 96), False),
    "fp8_blocks": ("fp8", (128, 128), False),
    "fp8_fine": ("fp8", (1, 64), False),
    "e5m2_tensor": ("fp8_e5m2", (0, 0), False),
}

results = functools.partial(results_of, weights.ALGORITHMS)


def factors(scheme, m, n, k, dtype=BF16):
    """Whole numbers, with scales that are powers of two, so that a product has one right answer."""
    name, block, has_zero_points = SCHEMES[scheme]
    format, draw = FORMATS[name], functools.partial(torch.randint, device="cuda")
    blocks = scale_shape(n, k, block)
    codes = {INT4: (0, 256), INT8: (-128, 128)}.get(format, (-7, 8))
    data = draw(*codes, (n, stored_width(format.dtype, k))).to(format.dtype)
    zero_point = None
    if has_zero_points:
        zero_point = draw(format.lowest, format.highest + 1, blocks).to(torch.int8)
    scale, padding = draw(1, 4, blocks).float().exp2() / 1024, padding_of(format.dtype, k)
    weight = quant.QuantizedTensor(data, scale, zero_point, block, dtype, padding)
    return draw(-2, 3, (m, k)).to(dtype), weight


def exact_product(x, weight):
    return x.double() @ in_fp64(weight).T


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_configuration_is_exact(device, monkeypatch, scheme, dtype):
    monkeypatch.setattr(weights, "_OFFERED", 12)
    for size in (1, 50, 712), (17, 264, 2080), (257, 1000, 1296):
        x, weight = factors(scheme, *size, dtype)
        expected = exact_product(x, weight).to(dtype)
        assert_all_equal(results(x, weight, every_config=True), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("out_dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("scheme", ["int4_fine", "int8_row"])
def test_blocks_take_several_tiles(device, scheme, out_dtype):
    x, weight = factors(scheme, 2000, 4104, 272)
    found = results(x, weight, out_dtype=out_dtype, every_config=True)
    assert_all_equal(found, exact_product(x, weight).to(out_dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_width_of_tile(device, monkeypatch, dtype):
    monkeypatch.setattr(weights, "_OFFERED", 40)
    for m in range(2 * 128 - 3, 2 * 256, 2 * 16):
        x, weight = factors("int4", m, 136, 2080, dtype)
        for out_dtype in dtype, FP32:
            found = results_of(["weights_tiled"], x, weight, out_dtype=out_dtype, every_config=True)
            assert_all_equal(found, exact_product(x, weight).to(out_dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("size", [(200, 250, 8192), (1100, 4104, 2080)], ids=str)
def test_a_split_sum_has_one_bias(device, monkeypatch, size):
    monkeypatch.setattr(weights, "_OFFERED", 12)
    x, weight = factors("int4", *size)
    bias = torch.randint(-3, 4, size[1:2], device=device).to(BF16)
    found = results(x, weight, bias, every_config=True)
    assert_all_equal(found, (exact_product(x, weight) + bias).to(BF16))


@pytest.mark.gpu
def test_random_sizes(device):
    draw = random.Random(0)
    for scheme in [*SCHEMES] * 8:
        x, weight = factors(scheme, *(round(2 ** draw.uniform(0, 11)) for _ in range(3)))
        assert_all_equal(results(x, weight, out_dtype=FP32), exact_product(x, weight))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("size", [1e-4, 1000])
def test_as_accurate_as_dequantizing_first(device, dtype, format, size):
    for m, granularity in (5, 128), (5, 32), (200, "row"):
        x = torch.randn(m, 1024, device=device, dtype=dtype) / (16 * size**0.5)
        weight = quant.quantize(torch.randn(136, 1024, device=device) * size, format, granularity)
        stock = F.linear(x, weight.dequantize(dtype))
        for name, actual in results(x, weight, every_config=True):
            assert_accurate(actual, stock, exact_product(x, weight), name)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("format", ["fp8", "fp8_e5m2"])
def test_every_fp8_code(device, dtype, format):
    data = torch.zeros(256, 16, device=device, dtype=torch.uint8)
    data[:, 3] = torch.arange(256)
    one = torch.ones(1, 1, device=device)
    weight = quant.QuantizedTensor(data.view(FORMATS[format].dtype), one)
    for m in 1, 130:
        expected = weight.data[:, 3].to(dtype).expand(m, -1)
        for _, actual in results(torch.ones(m, 16, device=device, dtype=dtype), weight):
            torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("n", [200, 203])
@pytest.mark.parametrize("dtype", [*HALVES, FP32], ids=str)
def test_bias_and_activations(device, dtype, n):
    x, weight = factors("int4", 150, n, 1024, BF16 if dtype == FP32 else dtype)
    bias = torch.randn(n + 1, device=device, dtype=dtype)[1:]
    total = exact_product(x, weight) + bias
    for activation, kind in ACTIVATIONS.items():
        stock, exact = kind.stock(total.to(dtype)), kind.stock(total)
        for name, actual in results(x, weight, bias, activation=activation, out_dtype=dtype):
            assert_accurate(actual, stock, exact, f"{activation} by {name}")


@pytest.mark.gpu
@pytest.mark.parametrize("n", [200, 203])
@pytest.mark.parametrize("format", ["int8", "fp8", "fp8_e5m2"])
def test_eight_bit_output(device, format, n):
    x, weight = factors("int4", 150, n, 64)
    dtype, scale = FORMATS[format].dtype, torch.full((1, 1), 0.003, device=device)
    total = exact_product(x, weight).float()
    expected, _, _ = reference.quantize(total, scale, None, dtype, (0, 0), True)
    assert_all_equal(results(x, weight, out_dtype=dtype, out_scale=scale), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("k", [296, 301])
@pytest.mark.parametrize(("start", "stride"), [(1, 304), (0, 301), (16, 320), (0, 0)])
def test_rows_at_any_address_among_nan(device, start, stride, k):
    def placed(matrix):
        memory = torch.full((32000,), torch.nan, device=device).to(matrix.dtype)
        memory.as_strided(matrix.shape, (stride or k, 1), start).copy_(matrix)
        return memory.as_strided(matrix.shape, (stride, 1), start)

    x, weight = factors("fp8_fine", 70, 72, k)
    x, weight.data = placed(x), placed(weight.data)
    assert_all_equal(results(x, weight, out_dtype=FP32), exact_product(x, weight))


@pytest.mark.gpu
def test_a_nan_stays_in_its_row(device):
    x, weight = factors("int4", 70, 72, 300)
    x[5, 299] = torch.nan
    for _, actual in results(x, weight):
        assert torch.equal(actual.isnan(), x.isnan().any(1, keepdim=True).expand(-1, 72))


@pytest.mark.gpu
def test_portable_setting_takes_the_direct_kernel(device):
    x, weight = factors("int4", 4, 512, 512)
    with hpc_ops.settings(portable=True):
        assert hpc_ops.plan(quant.linear, x, weight).algorithm == "weights_direct"


def problem(scheme, m, n, k):
    name, *rest = SCHEMES[scheme]
    dtype = FORMATS[name].dtype
    x, weight = (
        Factor(BF16, k, True, (0, 0), False),
        Factor(dtype, stored_width(dtype, k), True, *rest),
    )
    return Problem(m, n, k, x, weight, BF16, BF16, False, False)


def test_plans_fit():
    sizes = (1, 1, 1), (16, 14336, 4096), (32, 50257, 712), (100, 4096, 8192), (8192, 8192, 8192)
    assert_plans_fit(planner, (problem(s, *size) for s, size in itertools.product(SCHEMES, sizes)))


@pytest.mark.parametrize("card", [H100, A100])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_few_rows_never_dequantize_the_weight(card, scheme):
    for m, (n, k) in itertools.product((1, 16), ((576, 1536), (4096, 14336), (128256, 4096))):
        assert planner.propose(card, *problem(scheme, m, n, k))[0].algorithm in weights.ALGORITHMS
