"""Products of two 8-bit factors, on every kernel and configuration that can take them."""

import functools
import itertools
import random

import pytest
import torch

import hpc_ops
from hpc_ops import quant
from hpc_ops.profiling.accuracy import assert_accurate
from hpc_ops.quant import reference
from hpc_ops.quant.formats import scale_shape
from hpc_ops.quant.planning import planner
from hpc_ops.quant.problem import Factor, Problem
from hpc_ops.quant.routes import eight
from hpc_ops.runtime.activations import ACTIVATIONS
from tests.contract.planning import A100, H100, assert_plans_fit
from tests.quant.products import assert_all_equal, in_fp64, results_of

INT8, E4M3, E5M2 = torch.int8, torch.float8_e4m3fn, torch.float8_e5m2
TENSOR, ROW, GROUP, BLOCK = (0, 0), (1, 0), (1, 128), (128, 128)

# Each factor's dtype, block, and whether it has zero points.
SCHEMES = {
    "int8": ((INT8, ROW, False), (INT8, ROW, False)),
    "int8_zero_points": ((INT8, ROW, True), (INT8, ROW, True)),
    "int8_input_zero_point": ((INT8, TENSOR, True), (INT8, (32, 0), False)),
    "int8_weight_zero_points": ((INT8, ROW, False), (INT8, ROW, True)),
    "fp8_tensor": ((E4M3, TENSOR, False), (E4M3, TENSOR, False)),
    "fp8_row": ((E5M2, ROW, False), (E4M3, ROW, False)),
    "fp8_block": ((E4M3, GROUP, False), (E4M3, BLOCK, False)),
    "fp8_row_block": ((E5M2, ROW, False), (E5M2, (64, 128), False)),
    "fp8_groups": ((E4M3, GROUP, False), (E5M2, GROUP, False)),
    "fp8_block_row": ((E4M3, BLOCK, False), (E4M3, ROW, False)),
}


def whole_numbers(rows, k, dtype, block, has_zero_points):
    """With scales that are powers of two, so that a product has one right answer."""
    draw = functools.partial(torch.randint, device="cuda")
    low, high = (-128, 128) if dtype == INT8 else (-2, 3)
    blocks = scale_shape(rows, k, block)
    zero_point = draw(low, high, blocks).to(INT8) if has_zero_points else None
    data, scale = draw(low, high, (rows, k)).to(dtype), draw(1, 4, blocks).float().exp2() / 1024
    return quant.QuantizedTensor(data, scale, zero_point, block)


def factors(scheme, m, n, k):
    return whole_numbers(m, k, *SCHEMES[scheme][0]), whole_numbers(n, k, *SCHEMES[scheme][1])


def exact_product(x, weight):
    return in_fp64(x) @ in_fp64(weight).T


results = functools.partial(results_of, eight.ALGORITHMS)


@pytest.fixture
def hopper():
    if not hpc_ops.runtime.cards.is_hopper(0):
        pytest.skip("needs FP8 tensor cores")


@pytest.fixture
def scheme(request):
    if request.param.startswith("fp8"):
        request.getfixturevalue("hopper")
    return request.param


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", SCHEMES, indirect=True)
@pytest.mark.parametrize("size", [(1, 50, 712), (17, 264, 2048), (300, 1000, 1296)], ids=str)
def test_every_configuration_is_exact(device, monkeypatch, scheme, size):
    monkeypatch.setattr(eight, "_OFFERED", 200)
    x, weight = factors(scheme, *size)
    assert_all_equal(results(x, weight, every_config=True), exact_product(x, weight).float())


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["int8", "fp8_row"], indirect=True)
@pytest.mark.parametrize("n", [592, 591])
def test_every_configuration_stores_every_type(device, monkeypatch, scheme, n):
    monkeypatch.setattr(eight, "_OFFERED", 200)
    x, weight = factors(scheme, 150, n, 256)
    total, scale = exact_product(x, weight).float(), torch.full((1, 1), 1e-3, device=device)
    run = functools.partial(results, x, weight, every_config=True)
    assert_all_equal(run(out_dtype=torch.float16), total.half())
    assert_all_equal(run(out_dtype=torch.bfloat16, activation="relu"), total.relu().bfloat16())
    narrow, _, _ = reference.quantize(total, scale, None, E4M3, TENSOR, True)
    assert_all_equal(run(out_dtype=E4M3, out_scale=scale), narrow)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["int8_zero_points", "fp8_row", "fp8_block"], indirect=True)
def test_blocks_take_several_tiles(device, scheme):
    x, weight = factors(scheme, 3000, 4104, 272)
    found = results(x, weight, out_dtype=torch.bfloat16, every_config=True)
    assert_all_equal(found, exact_product(x, weight).float().bfloat16())


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["int8", "fp8_groups"], indirect=True)
def test_random_sizes(device, scheme):
    draw = random.Random(0)
    for _ in range(25):
        x, weight = factors(scheme, *(round(2 ** draw.uniform(0, 11)) for _ in range(3)))
        dtype = draw.choice([torch.bfloat16, torch.float16, torch.float32])
        found = results(x, weight, out_dtype=dtype)
        assert_all_equal(found, exact_product(x, weight).float().to(dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("n", [200, 203])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_bias_and_activations(device, dtype, n):
    x, weight = factors("int8", 150, n, 64)
    bias = torch.randn(n + 1, device=device, dtype=dtype)[1:]
    total = exact_product(x, weight) + bias
    for activation, kind in ACTIVATIONS.items():
        stock, exact = kind.stock(total.to(dtype)), kind.stock(total)
        for name, actual in results(x, weight, bias, activation=activation, out_dtype=dtype):
            assert_accurate(actual, stock, exact, f"{activation} by {name}")


@pytest.mark.gpu
@pytest.mark.parametrize("n", [208, 203])
@pytest.mark.parametrize("dtype", [INT8, E4M3, E5M2], ids=str)
@pytest.mark.parametrize("out_scale", [3e-6, 0.003], ids=["saturating", "fitting"])
def test_eight_bit_output(device, dtype, n, out_scale):
    x, weight = factors("int8", 150, n, 64)
    scale = torch.full((1, 1), out_scale, device=device)
    total = exact_product(x, weight).float()
    expected, _, _ = reference.quantize(total, scale, None, dtype, TENSOR, True)
    found = results(x, weight, out_dtype=dtype, out_scale=scale, every_config=True)
    assert_all_equal(found, expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("start", "stride"), [(1, 304), (0, 301), (16, 320), (0, 0)])
def test_rows_at_any_address(device, start, stride):
    x, weight = factors("int8_zero_points", 40, 72, 300)
    for factor in (x, weight):
        memory = torch.randint(-128, 128, (32000,), device=device, dtype=INT8)
        factor.data = memory.as_strided(factor.data.shape, (stride, 1), start)
    assert_all_equal(results(x, weight), exact_product(x, weight).float())


@pytest.mark.gpu
@pytest.mark.parametrize(("scheme", "k"), [("int8", 131056), ("int8_zero_points", 33024)])
def test_the_largest_integer_sums_are_exact(device, scheme, k):
    x, weight = factors(scheme, 3, 8, k)
    for factor in (x, weight):
        factor.data.fill_(-128)
        if factor.zero_point is not None:
            factor.zero_point.fill_(127)
    assert_all_equal(results(x, weight), exact_product(x, weight).float())


@pytest.mark.gpu
@pytest.mark.parametrize("m", [16, 256])
def test_fp8_sums_are_as_accurate_as_torchs(device, hopper, m):
    # Positive terms are the worst for the tensor cores' short sums, which truncate.
    one = torch.ones(1, 1, device=device)
    x, weight = (
        quant.QuantizedTensor(torch.rand(rows, 16384, device=device).to(E4M3), one)
        for rows in (m, 256)
    )
    stock = torch._scaled_mm(x.data, weight.data.T, one, one, out_dtype=torch.float32)
    for name, actual in results(x, weight):
        if not name.startswith(eight.FAST):
            assert_accurate(actual, stock, exact_product(x, weight), name)


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 75])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_cublas_takes_views_and_a_bias(device, hopper, m, dtype):
    x, weight = factors("fp8_tensor", 2 * m, 80, 320)
    x.data, weight.data = x.data.view(2, m, 320)[1:, :, 16:288], weight.data[:, 32:304]
    x.scale = x.scale.repeat(2, 1)[1:]
    bias = (torch.randint(-8, 8, (81,), device=device) / 256).to(dtype)[1:].requires_grad_()
    actual = quant.linear(x, weight, bias, out_dtype=dtype, algorithm="cublas")
    assert_all_equal([("cublas", actual)], (exact_product(x, weight) + bias).to(dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("size", [(4, 16, 256), (76, 208, 640), (260, 384, 1024)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_cublas_is_exact(device, hopper, size, dtype):
    x, weight = factors("fp8_tensor", *size)
    found = results_of(["cublas"], x, weight, out_dtype=dtype)
    assert_all_equal(found, exact_product(x, weight).to(dtype))


@pytest.mark.gpu
def test_strict_keeps_cublas_out(device, hopper):
    x, weight = factors("fp8_tensor", 3808, 384, 3760)
    for strict in (False, True):
        with hpc_ops.settings(strict=strict):
            assert hpc_ops.plan(quant.linear, x, weight).vendor is not strict


def problem(scheme, m, n, k):
    x, weight = (Factor(dtype, k, True, *rest) for dtype, *rest in SCHEMES[scheme])
    return Problem(m, n, k, x, weight, torch.bfloat16, torch.bfloat16, False, False)


def test_plans_fit():
    sizes = (1, 1, 1), (16, 14336, 4096), (32, 50257, 712), (100, 4096, 8192), (8192, 8192, 8192)
    assert_plans_fit(planner, (problem(s, *size) for s, size in itertools.product(SCHEMES, sizes)))


@pytest.mark.parametrize("card", [H100, A100])
@pytest.mark.parametrize(("scheme", "k"), [("int8", 131071), ("int8_zero_points", 33025)])
def test_no_sum_may_overflow(card, scheme, k):
    assert list(eight.offers(card, problem(scheme, 4, 4, k)))
    assert not list(eight.offers(card, problem(scheme, 4, 4, k + 1)))


def test_fast_sums_are_only_on_request():
    plans = [offer.plan for offer in eight.offers(H100, problem("fp8_row", 4096, 4096, 4096))]
    fast = [plan for plan in plans if plan.name.endswith("/fast")]
    assert fast
    assert all(plan.on_request and plan.algorithm == eight.FAST for plan in fast)
