import io
import itertools

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch.utils.flop_counter import FlopCounterMode

import hpc_ops
from hpc_ops import quant
from hpc_ops.profiling.accuracy import assert_accurate
from tests.quant.formula import KINDS, relative_error, rounded

GRANULARITIES = ["tensor", "row", 32, 128, (128, 128)]


def assert_is_product(out, x, weight, bias=None, activate=lambda total: total):
    """As accurate as stock torch on the dequantized factors."""

    def product(dtype):
        left = x.to(dtype) if isinstance(x, torch.Tensor) else x.dequantize(dtype)
        return activate(
            F.linear(left, weight.dequantize(dtype), bias if bias is None else bias.to(dtype))
        )

    with hpc_ops.settings(strict=False):
        assert_accurate(out, product(out.dtype), product(torch.float64))


@pytest.mark.parametrize("portable", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_every_pair_of_formats_computes(kind, portable, device):
    dense, bias = torch.randn(50, 712, device=device), torch.randn(50, device=device).bfloat16()
    rows, theirs = itertools.cycle([1, 7, 17, 257]), itertools.cycle([*GRANULARITIES, "row"])
    for granularity, x_kind in itertools.product(GRANULARITIES, [None, *KINDS]):
        weight = quant.quantize(dense, kind[0], granularity, kind[1])
        x = torch.randn(next(rows), 712, device=device).bfloat16()
        x = x if x_kind is None else quant.quantize(x, x_kind[0], next(theirs), x_kind[1])
        with hpc_ops.settings(portable=portable):
            out = quant.linear(x, weight, bias)
        try:
            assert_is_product(out, x, weight, bias)
        except AssertionError as error:
            raise AssertionError(f"{x_kind}, {x.shape}, {weight}: {error}") from error


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_other_dtypes_and_a_wider_output(dtype, device):
    x = torch.randn(2, 9, 200, device=device).to(dtype)
    weight = quant.quantize(torch.randn(40, 200, device=device), "int4", 64, False)
    assert_is_product(quant.linear(x, weight, activation="silu"), x, weight, activate=F.silu)
    wide = quant.linear(x, weight, out_dtype=torch.float32)
    assert wide.dtype == torch.float32
    assert (
        relative_error(wide, x.double() @ weight.dequantize().double().T)
        < 4 * torch.finfo(dtype).eps
    )


@pytest.mark.parametrize("out_format", ["int8", "fp8"])
def test_an_eight_bit_output_saturates(out_format, device):
    x = quant.quantize(torch.tensor([[1.0] * 32, [-9.0] * 32], device=device), "int8", scale=1.0)
    weight = quant.quantize(torch.tensor([[2.0] * 32, [100.0] * 32], device=device), scale=1.0)
    dtype, most, least = {"int8": (torch.int8, 127, -128), "fp8": (torch.float8_e4m3fn, 448, -448)}[
        out_format
    ]
    out = quant.linear(x, weight, out_dtype=dtype, out_scale=8.0)
    assert out.format == out_format
    assert (out.dequantize() / 8).tolist() == [[8, min(most, 384)], [-72, least]]


@pytest.mark.parametrize("format", ["int8", "fp8"])
def test_the_gradient_passes_straight_through_a_quantized_input(format, device):
    x = torch.randn(17, 128, device=device).bfloat16().requires_grad_()
    weight = quant.quantize(torch.randn(48, 128, device=device), format)
    out = quant.linear(x, weight, input_format=format)
    assert torch.equal(out, quant.linear(quant.quantize(x, format), weight))
    grad = torch.randn_like(out)
    stock, exact = (grad.to(d) @ weight.dequantize().to(d) for d in (torch.bfloat16, torch.float64))
    assert_accurate(torch.autograd.grad(out, x, grad)[0], stock, exact)


def test_second_derivatives(device):
    x = torch.randn(5, 32, device=device, requires_grad=True)
    weight = quant.quantize(torch.randn(8, 32, device=device))
    results = []
    for out in (quant.linear(x, weight, activation="silu"), F.silu(x @ weight.dequantize().T)):
        (first,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
        results += torch.autograd.grad(first.sum(), x)
    assert relative_error(*results) < 1e-5


def test_empty_sides(device):
    bias = torch.tensor([-1.0, 2.0], device=device)
    hollow = quant.quantize(torch.ones(2, 0, device=device))
    assert quant.linear(bias.new_ones(1, 0), hollow, bias, activation="relu").tolist() == [[0, 2]]
    weight = quant.quantize(torch.ones(2, 8, device=device))
    assert quant.linear(bias.new_ones(0, 8), weight, bias, input_format="int8").shape == (0, 2)


class Chain(torch.nn.Module):
    def forward(self, x, weight):
        hidden = quant.linear(quant.rms_norm(x), weight, activation="gelu", out_scale=0.25)
        return hidden, quant.linear(x, weight, activation="silu")


def test_quantized_tensors_cross_export(device):
    x, weight = torch.randn(4, 32, device=device), quant.quantize(torch.randn(8, 32, device=device))
    program = torch.export.export(Chain(), (x, weight))
    program.example_inputs = None
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    leaf = x.clone().requires_grad_()
    (hidden, out), (expected, _) = (
        torch.export.load(file).module()(leaf, weight),
        Chain()(x, weight),
    )
    assert torch.equal(hidden.dequantize(), expected.dequantize())
    # It was exported without grad, and so with its activation fused.
    (grad,) = torch.autograd.grad(out.sum(), leaf)
    (stock,) = torch.autograd.grad(F.silu(leaf @ weight.dequantize().T).sum(), leaf)
    assert relative_error(grad, stock) < 1e-5


def test_flops(device):
    weight = quant.quantize(torch.ones(8, 40, device=device), "int4")
    with FlopCounterMode(display=False) as counter:
        quant.linear(torch.ones(2, 3, 40, device=device), weight)
    assert counter.get_total_flops() == 2 * 6 * 8 * 40


@pytest.mark.parametrize(
    ("scaling", "along", "over_weight", "gradient_format"),
    [
        ("row", "row", "row", "fp8"),
        ("tensor", "tensor", "tensor", "fp8_e5m2"),
        ("block", 128, (128, 128), "fp8"),
    ],
)
def test_all_three_training_products_are_in_fp8(
    scaling, along, over_weight, gradient_format, device
):
    layer = quant.Fp8Linear(144, 160, False, device, scaling=scaling)
    x = torch.randn(130, 144, device=device).bfloat16().requires_grad_()
    grad, weight = torch.randn(130, 160, device=device).bfloat16(), layer.weight
    with torch.autocast(device, torch.bfloat16):
        out = layer(x)
    out.backward(grad)
    assert (out.dtype, weight.grad.dtype) == (torch.bfloat16, torch.float32)
    for actual, left, right in [
        (out, rounded(x, "fp8", along), rounded(weight, "fp8", over_weight)),
        (x.grad, rounded(grad, gradient_format, along), rounded(weight.T, "fp8", over_weight)),
        (weight.grad, rounded(grad.T, gradient_format, along), rounded(x.T, "fp8", along)),
    ]:
        # A factor left unrounded would miss by 2.7%.
        assert (
            relative_error(actual, left.double() @ right.double().T)
            < torch.finfo(torch.bfloat16).eps
        )


def test_messages(device):
    x = torch.ones(4, 64, device=device)
    weight = quant.quantize(x[:2])
    calls = [
        lambda: quant.linear(x, x),
        lambda: quant.linear(x[:, :8], weight),
        lambda: quant.linear(quant.quantize(x[:, :63], "int4"), quant.quantize(x, "int4")),
        lambda: quant.linear(x.to(torch.int8), weight),
        lambda: quant.linear(x, weight, x[0]),
        lambda: quant.linear(x, weight, out_dtype=torch.int8),
        lambda: quant.linear(x, weight, out_dtype=torch.float32, out_scale=1.0),
        lambda: quant.linear(quant.quantize(x), weight, input_format="fp8"),
        lambda: quant.fp8_linear(x, x, scaling="column"),
    ]
    messages = []
    for call in calls:
        with pytest.raises((TypeError, ValueError, RuntimeError)) as caught:
            call()
        messages.append(f"{caught.typename}: {caught.value}")
    assert_expected_inline(
        "\n".join(messages),
        """\
TypeError: hpc_ops.quant.linear: expected `weight` to be a QuantizedTensor, from quant.quantize, got Tensor
RuntimeError: hpc_ops.quant.linear: expected `input` to end in size 64, since `weight` has shape [2, 64], got shape [4, 8]
RuntimeError: hpc_ops.quant.linear: expected `input` to end in size 64, since `weight` has shape [4, 64], got shape [4, 63]
RuntimeError: hpc_ops.quant.linear: expected `input` to be a float tensor or a QuantizedTensor, got torch.int8
RuntimeError: hpc_ops.quant.linear: expected `bias` to have shape [2], got [64]
RuntimeError: hpc_ops.quant.linear: expected `out_scale` to be given for an output of torch.int8, got None
RuntimeError: hpc_ops.quant.linear: expected `out_dtype` to be int8 or a float8, to go with `out_scale`, got torch.float32
RuntimeError: hpc_ops.quant.linear: expected `input_format` to be None for a quantized input, got torch.float8_e4m3fn
ValueError: hpc_ops.quant.fp8_linear: expected `scaling` to be one of 'row', 'tensor', 'block', got 'column'""",
    )


def test_schemas():
    names = ["quantize", "quantize_with_transpose", "dequantize", "fake_quantize"]
    names += ["rms_norm_quantized", "swiglu_quantized", "quant_linear", "fp8_linear"]
    schemas = "\n".join(str(getattr(torch.ops.hpc_ops, name).default._schema) for name in names)
    assert_expected_inline(
        schemas,
        """\
hpc_ops::quantize(Tensor x, Tensor? scale, Tensor? zero_point, ScalarType storage, int[2] block, bool symmetric) -> (Tensor, Tensor?, Tensor?)
hpc_ops::quantize_with_transpose(Tensor x, ScalarType storage, int[2] block) -> (Tensor, Tensor, Tensor, Tensor)
hpc_ops::dequantize(Tensor data, Tensor scale, Tensor? zero_point, int[2] block, int padding, ScalarType dtype) -> Tensor
hpc_ops::fake_quantize(Tensor x, Tensor? scale, Tensor? zero_point, ScalarType storage, int[2] block, bool symmetric) -> Tensor
hpc_ops::rms_norm_quantized(Tensor x, Tensor? residual, Tensor? weight, float eps, Tensor? scale, Tensor? zero_point, ScalarType storage, int[2] block, bool symmetric) -> (Tensor, Tensor?, Tensor?, Tensor?)
hpc_ops::swiglu_quantized(Tensor gate, Tensor up, Tensor? scale, Tensor? zero_point, ScalarType storage, int[2] block, bool symmetric) -> (Tensor, Tensor?, Tensor?)
hpc_ops::quant_linear(Tensor input, Tensor? input_scale, Tensor? input_zero_point, Tensor weight, Tensor scale, Tensor? zero_point, Tensor? bias, Tensor? out_scale, int[2] input_block, int[2] block, int padding, ScalarType? input_storage, str? activation, ScalarType dtype, ScalarType out_dtype, str? algorithm) -> Tensor
hpc_ops::fp8_linear(Tensor input, Tensor weight, Tensor? bias, str scaling) -> Tensor""",
    )
