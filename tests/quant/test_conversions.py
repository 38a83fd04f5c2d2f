import itertools

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

import hpc_ops
from hpc_ops import quant
from hpc_ops.quant import cuts, sums
from hpc_ops.runtime import plans
from tests.contract import FLOATS
from tests.contract.planning import assert_plans_fit
from tests.quant.formula import KINDS, assert_same_parts, rounded

GRANULARITIES = ["tensor", "row", 8, 32, 128, 40, 512, (128, 128), (3, 16), (200, 256)]
SHAPES = [(1, 1), (3, 8), (5, 75), (257, 712), (130, 4097), (2, 33000), (1000, 24)]


def varied(shape, dtype, device):
    return (torch.randn(shape) * torch.randn(shape[0], 1).exp() + 0.3).to(device, dtype)


def on_cpu(function, x, *args, **options):
    with hpc_ops.settings(strict=False):
        return function(x.cpu(), *args, **options)


@pytest.mark.parametrize(("format", "symmetric"), KINDS)
def test_values_follow_the_formula(format, symmetric, device):
    x = varied((7, 75), torch.float32, device)
    for granularity in ["tensor", "row", 32, (3, 16)]:
        quantized = quant.quantize(x, format, granularity, symmetric)
        assert torch.equal(quantized.dequantize(), rounded(x, format, granularity, symmetric))
        assert (quantized.shape, quantized.format) == (x.shape, format)
        assert (quantized.granularity, quantized.symmetric) == (granularity, symmetric)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_kernels_give_the_bits_of_the_reference(shape, device):
    dtypes = itertools.cycle([*FLOATS, FLOATS[0], FLOATS[0]])
    for (format, symmetric), granularity in itertools.product(KINDS, GRANULARITIES):
        x, request = varied(shape, next(dtypes), device), (format, granularity, symmetric)
        expected = on_cpu(quant.quantize, x, *request)
        given = {"scale": expected.scale / 2, "zero_point": expected.zero_point}
        saturated = on_cpu(quant.quantize, x, *request, **given)
        try:
            for laid_out in (x, x.T.contiguous().T):
                assert_same_parts(quant.quantize(laid_out, *request), expected)
                assert_same_parts(quant.quantize(laid_out, *request, **given), saturated)
            values = expected.dequantize()
            assert torch.equal(expected.to(device).dequantize().cpu(), values), "dequantize"
            assert torch.equal(quant.fake_quantize(x, *request).cpu(), values), "fake_quantize"
            if symmetric:
                straight, turned = quant.quantize_with_transpose(x, format, granularity)
                assert_same_parts(straight, expected)
                assert_same_parts(turned, on_cpu(quant.quantize, x.T, *request))
        except AssertionError as error:
            raise AssertionError(f"{request} in {x.dtype}: {error}") from error


@pytest.mark.gpu
@pytest.mark.parametrize("request_", [("int8", "row"), ("int4", 64, False), ("fp8", 128)], ids=str)
def test_every_plan_gives_the_same_bits(request_, device):
    x = varied((37, 1416), torch.bfloat16, device)
    expected = on_cpu(quant.quantize, x, *request_)
    rivals = hpc_ops.candidates(quant.quantize, x, *request_)
    assert {plan.algorithm for plan in rivals} == {"rows", "tiles"}
    for plan in rivals:
        with plans.refereed(lambda *_, plan=plan: plan):
            assert_same_parts(quant.quantize(x, *request_), expected)


@pytest.mark.parametrize(("format", "symmetric"), KINDS)
def test_degenerate_rows_stay_finite(format, symmetric, device):
    rows = [[0.0] * 8, [2.5] * 8, [1e-30] * 8, [-1.0, -2.0] * 4, [3e38, -3e38] * 4, [1e-44] * 8]
    x = torch.tensor(rows, device=device)
    values = quant.quantize(x, format, "row", symmetric).dequantize()
    assert values.isfinite().all() and not values[0].any()
    torch.testing.assert_close(values[1:3], x[1:3], atol=0, rtol=1e-6)
    torch.testing.assert_close(values[3:5], x[3:5], atol=0, rtol=0.15)


@pytest.mark.parametrize(
    ("format", "values", "expected"),
    [
        ("fp8", [448, 500, -1e4, float("inf"), 17, 19], [448, 448, -448, 448, 16, 20]),
        ("fp8_e5m2", [1e6, -float("inf"), 9, 11], [57344, -57344, 8, 12]),
        ("int8", [0.5, 1.5, 2.5, -0.5, 300, -1e20, float("inf")], [0, 2, 2, 0, 127, -128, 127]),
        ("int4", [0.5, 1.5, 7.5, -8.5, -100], [0, 2, 7, -8, -8]),
    ],
)
def test_ties_go_to_even_and_the_rest_saturates(format, values, expected, device):
    quantized = quant.quantize(torch.tensor([values], device=device), format, "tensor", scale=1.0)
    assert quantized.dequantize().tolist() == [expected]


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
@pytest.mark.parametrize("granularity", [32, (2, 32)], ids=str)
def test_a_value_that_is_not_finite_spoils_its_own_block(bad, granularity, device):
    x = torch.ones(4, 64, device=device)
    x[2, 40] = bad
    for format, symmetric in KINDS:
        finite = quant.quantize(x, format, granularity, symmetric).dequantize().isfinite()
        assert not finite[2, 32:].any() and finite[:2].all() and finite[:, :32].all()


@pytest.mark.parametrize("shape", [(0, 8), (3, 0), (2, 0, 5)], ids=str)
def test_empty_tensors(shape, device):
    for granularity, format in itertools.product(["tensor", "row", 32], ["int8", "int4"]):
        quantized = quant.quantize(torch.ones(shape, device=device), format, granularity, False)
        assert quantized.dequantize().shape == shape and quantized.scale.isfinite().all()


def test_fake_quantize_stops_the_gradient_where_it_saturates(device):
    x = torch.tensor([0.26, 12.0, 13.0, -14.0], device=device, requires_grad=True)
    ours = quant.fake_quantize(x, "int8", "tensor", scale=0.1, zero_point=3)
    stock = torch.fake_quantize_per_tensor_affine(x, 0.1, 3, -128, 127)
    assert torch.equal(ours, stock)
    assert torch.autograd.grad(ours.sum(), x)[0].tolist() == [1, 1, 0, 0]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(5, 77), (3, 4096), (2, 40000)], ids=str)
def test_fused_forms_quantize_what_the_plain_ops_give(shape, dtype, device):
    x, other, weight = (torch.randn(s, device=device).to(dtype) for s in (shape, shape, shape[1]))

    def norm(x, weight):
        return F.rms_norm(x.double(), shape[1:], weight, 1e-6)

    for request in [("int8", "row", False), ("fp8", 128), ("int4", 32), ("int8", "tensor")]:
        summed, total = quant.add_rms_norm(x, other, weight, 1e-6, *request)
        assert torch.equal(total, x + other)
        for quantized, exact in [
            (summed, norm(total, weight.double())),
            (quant.rms_norm(x, None, 1e-6, *request), norm(x, None)),
            (quant.rms_norm(x, weight.float(), 1e-6, *request), norm(x, weight.double())),
            (quant.swiglu(x, other, *request), F.silu(x.double()) * other),
        ]:
            composed = quant.quantize(exact.to(dtype), *request)
            eps = torch.finfo(dtype).eps
            torch.testing.assert_close(quantized.scale, composed.scale, atol=0, rtol=8 * eps)
            ours, theirs = ((each.dequantize() - exact).norm() for each in (quantized, composed))
            assert ours < 1.05 * theirs


def test_the_sum_beside_a_quantized_norm_keeps_its_gradient(device):
    x = torch.randn(3, 16, device=device, requires_grad=True)
    quant.add_rms_norm(x, torch.ones_like(x))[1].sum().backward()
    assert (x.grad == 1).all()


@pytest.mark.gpu
def test_row_sums(device):
    codes = torch.randint(-128, 128, (9, 5003), device=device, dtype=torch.int8)[:, 2:]
    assert torch.equal(sums.row_sums(0, codes, 9, 5001, 5003).long(), codes.sum(1))


@pytest.mark.gpu
def test_offsets_past_32_bits(device):
    rows = torch.empty(2**31 + 64, device=device, dtype=torch.bfloat16).as_strided(
        (3, 64), (2**30, 1)
    )
    rows.copy_(torch.randn(3, 64))
    for granularity in ("row", (2, 32)):
        expected = quant.quantize(rows.contiguous(), "int8", granularity)
        assert_same_parts(quant.quantize(rows, "int8", granularity), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("granularity", ["row", (1, 40)], ids=str)
def test_outputs_past_32_bits(granularity, device):
    row = torch.randn(1, 32768, device=device).bfloat16()
    many, one = (quant.quantize(x, "int8", granularity) for x in (row.expand(65539, -1), row))
    assert torch.equal(many.data[-1:], one.data) and torch.equal(many.scale[-1:], one.scale)


def test_plans_fit_every_card():
    blocks = [(0, 0), (1, 0), (1, 128), (128, 128)]
    choices = [1, 70000], [1, 4096, 10**6], [2, 4], blocks, [False, True], [False, True]
    assert_plans_fit(cuts.planner, itertools.product(*choices))


def test_messages(device):
    x = torch.ones(4, 64, device=device)
    calls = [
        lambda: quant.quantize(x, "int3"),
        lambda: quant.quantize(x, "int8", "column"),
        lambda: quant.quantize(x, "int8", 12),
        lambda: quant.quantize(x, "fp8", symmetric=False),
        lambda: quant.quantize(x.long()),
        lambda: quant.quantize(x, scale=0.0),
        lambda: quant.quantize(x, "int8", 32, scale=x[0, :8].view(2, 4)),
        lambda: quant.quantize(x, zero_point=3),
        lambda: quant.dequantize(quant.QuantizedTensor(x.to(torch.int8), x[:1, :1], block=(1, 0))),
        lambda: quant.swiglu(x, x[:2]),
    ]
    messages = []
    for call in calls:
        with pytest.raises((ValueError, RuntimeError)) as caught:
            call()
        messages.append(f"{caught.typename}: {caught.value}")
    assert_expected_inline(
        "\n".join(messages),
        """\
ValueError: hpc_ops.quant.quantize: expected `format` to be one of 'int8', 'int4', 'fp8', 'fp8_e5m2', got 'int3'
ValueError: hpc_ops.quant.quantize: expected `granularity` to be 'tensor', 'row', a group size or a block's (rows, columns), got 'column'
ValueError: hpc_ops.quant.quantize: expected `granularity` to span a multiple of 8 columns, and under 2^31 each way, got (1, 12)
ValueError: hpc_ops.quant.quantize: expected `symmetric` to be True for an FP8 format, got False
RuntimeError: hpc_ops.quant.quantize: expected `x` to hold floats of 16 bits or more, in 1 or more dimensions, got torch.int64 of shape [4, 64]
ValueError: hpc_ops.quant.quantize: expected `scale` to be positive and in fp32's range, got 0.0
RuntimeError: hpc_ops.quant.quantize: expected `scale` to hold one number, or [4, 2] for this granularity, got shape [2, 4]
ValueError: hpc_ops.quant.quantize: expected `zero_point` to be given if and only if `scale` is, with symmetric=False, got a value
RuntimeError: hpc_ops.quant.dequantize: expected `tensor.scale` to have shape [4, 1], got [1, 1]
RuntimeError: hpc_ops.quant.swiglu: expected `up` to have shape [4, 64], got [2, 64]""",
    )


@pytest.mark.slow
def test_the_reference_compiles():
    def round_trip(x):
        return quant.quantize(x, "int4", 32, False).dequantize(), quant.fake_quantize(x, "fp8")

    compiled, x = torch.compile(round_trip, backend="eager", fullgraph=True), torch.randn(5, 75)
    torch.testing.assert_close(compiled(x), round_trip(x), rtol=0, atol=0)
