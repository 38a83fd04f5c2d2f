"""Quantized products, the layers around them, and the conversions."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.runner.case import PASSES, Args, Case, randn
from hpc_ops import quant
from hpc_ops.profiling.accuracy import assert_accurate
from hpc_ops.quant import QuantizedTensor
from hpc_ops.quant.formats import FORMATS, Granularity
from hpc_ops.quant.model import SCHEMES

BF16 = torch.bfloat16
# The granularities of the input and of the weight.
_SCALINGS: dict[str, tuple[Granularity, Granularity]] = {
    "tensorwise": ("tensor", "tensor"),
    "rowwise": ("row", "row"),
    "blockwise": (128, (128, 128)),
}
_CHECKED_ROWS = 64
_L2_BYTES = 50 * 2**20


def _factors(m: int, n: int, k: int) -> tuple[Tensor, Tensor]:
    return torch.randn(m, k, dtype=BF16), torch.randn(n, k, dtype=BF16) / k**0.5


def _check_product(results: list[Tensor], args: Args, input_format: str | None = None) -> None:
    """Rows from end to end, against the product of the dequantized factors."""
    x, weight = args[:2]
    rows = slice(None, None, max(x.shape[0] // _CHECKED_ROWS - 1, 1))
    x = quant.quantize(x, input_format) if input_format else x

    def product(dtype: torch.dtype) -> Tensor:
        left = x.to(dtype) if isinstance(x, Tensor) else x.dequantize(dtype)
        return F.linear(left[rows], weight.dequantize(torch.float32).to(dtype))

    assert_accurate(results[0][rows], product(BF16), product(torch.float32).double())


def _product_case(
    name: str, size: tuple[int, int, int], widths: tuple[float, float], **fields: Any
) -> Case:
    """`widths` are the bytes of an element of the input and of the weight."""
    m, n, k = size
    nbytes = (m * widths[0] + n * widths[1]) * k + 2 * m * n
    fields.setdefault("check", _check_product)
    return Case(
        f"{name} M{m} N{n} K{k}" + (f" {fields['interface']}" if "interface" in fields else ""),
        flops=2 * m * n * k,
        nbytes=nbytes,
        # The arguments hold the peers' weights too, so their size would give too few.
        copies=min(2 + int(2 * _L2_BYTES / nbytes), 32),
        **fields,
    )


def _ours(
    x: Tensor | QuantizedTensor, weight: QuantizedTensor, *_: Tensor, **options: Any
) -> Tensor:
    return quant.linear(x, weight, **options)


def _scaled_mm(x: QuantizedTensor, weight: QuantizedTensor, x_scale: Tensor) -> Tensor:
    return torch._scaled_mm(x.data, weight.data.T, x_scale, weight.scale.T, out_dtype=BF16)


def fp8(scaling: str, m: int, n: int, k: int, target: float | None = None) -> Case:
    def inputs() -> Args:
        pairs = zip(_factors(m, n, k), _SCALINGS[scaling], strict=True)
        x, weight = (quant.quantize(factor, "fp8", granularity) for factor, granularity in pairs)
        # torch wants the input's block scales by columns.
        return x, weight, x.scale.T.contiguous().T if scaling == "blockwise" else x.scale

    fields = {"inputs": inputs, "ours": _ours, "stock": _scaled_mm, "peak_scale": 2}
    return _product_case(f"fp8 {scaling}", (m, n, k), (1, 1), target=target, **fields)


def _int_mm(x: Tensor, weight: Tensor, x_scale: Tensor, scale: Tensor) -> Tensor:
    return (torch._int_mm(x, weight.T) * x_scale * scale.T).to(BF16)


@cache
def _autotuned_int_mm() -> Callable[..., Tensor]:
    return torch.compile(_int_mm, mode="max-autotune-no-cudagraphs", dynamic=False)


def _on_parts(
    function: Callable[..., Tensor], x: QuantizedTensor, weight: QuantizedTensor
) -> Tensor:
    return function(x.data, weight.data, x.scale, weight.scale)


def int8(m: int, n: int, k: int, target: float | None = None) -> Case:
    return _product_case(
        "int8 w8a8->bf16",
        (m, n, k),
        (1, 1),
        inputs=lambda: tuple(quant.quantize(factor, "int8") for factor in _factors(m, n, k)),
        ours=_ours,
        stock=partial(_on_parts, _int_mm),
        peers={"max-autotune": lambda x, weight: _on_parts(_autotuned_int_mm(), x, weight)},
        peak_scale=2,
        target=target,
    )


def _tinygemm_parts(weight: QuantizedTensor) -> tuple[Tensor, Tensor]:
    """Of the weight's size, with values of no meaning: this peer is only timed."""
    n, k = weight.shape
    packed = torch._convert_weight_to_int4pack(weight.data, 8)
    return packed, torch.rand(k // 128, n, 2, dtype=BF16)


def layer(scheme: str, m: int, n: int, k: int, target: float | None = None, **fields: Any) -> Case:
    """What `quantize_model` makes of a bf16 layer, against that layer."""
    format, granularity, symmetric, input_format = SCHEMES[scheme]
    with_tinygemm = scheme == "w4a16" and m <= 64 and k % 1024 == 0

    def inputs() -> Args:
        x, dense = _factors(m, n, k)
        weight = quant.quantize(dense, format, granularity, symmetric)
        return x, weight, dense, *(_tinygemm_parts(weight) if with_tinygemm else ())

    def tinygemm(x: Tensor, *others: Any) -> Tensor:
        return torch._weight_int4pack_mm(x, others[2], 128, others[3])

    return _product_case(
        {"w4a16": "int4 w4a16 g128"}.get(scheme, f"{scheme} Linear"),
        (m, n, k),
        (2, 0.5 + 5 / 128 if scheme == "w4a16" else 1),
        inputs=inputs,
        ours=partial(_ours, input_format=input_format),
        stock=lambda x, _, dense, *__: F.linear(x, dense),
        peers={"tinygemm": tinygemm} if with_tinygemm else {},
        peak_scale=2 if input_format else 1,
        check=partial(_check_product, input_format=input_format),
        target=target,
        **fields,
    )


def _check_training(results: list[Tensor], args: Args) -> None:
    """Each product is within FP8's roundings of the dense one."""
    x, weight, (grad,) = args
    for ours, dense in zip(results, (x @ weight.T, grad @ weight, grad.T @ x), strict=True):
        error = (ours - dense).float().norm() / dense.float().norm()
        if not error < 0.07:
            raise AssertionError(f"expected a relative error under 7%, got {error:.1%}")


def training(scaling: str, m: int, n: int, k: int) -> Case:
    return Case(
        f"Fp8Linear {scaling} {PASSES[True]} M{m} N{n} K{k}",
        lambda: tuple(factor.requires_grad_() for factor in _factors(m, n, k)),
        partial(quant.fp8_linear, scaling=scaling),
        F.linear,
        backward=True,
        flops=6 * m * n * k,
        peak_scale=2,
        check=_check_training,
    )


def _stock_quantize(x: Tensor, format: str, granularity: Granularity) -> tuple[Tensor, Tensor]:
    kind = FORMATS[format]
    width = {"row": x.shape[-1], "tensor": x.numel()}.get(str(granularity), granularity)
    blocks = x.float().view(-1, width)  # type: ignore[arg-type]
    scale = blocks.abs().amax(1, keepdim=True).clamp_min(1e-30) / kind.highest
    steps = blocks / scale if kind.dtype.is_floating_point else (blocks / scale).round()
    return steps.clamp(kind.lowest, kind.highest).to(kind.dtype).view(x.shape), scale


# For each source of values: our function, the stock one, and the number of matrices it reads.
_SOURCES: dict[str, tuple[Callable[..., Any], Callable[..., Tensor], int]] = {
    "quantize": (quant.quantize, lambda x: x, 1),
    "rms_norm + quantize": (quant.rms_norm, lambda x: F.rms_norm(x, x.shape[-1:]), 1),
    "swiglu + quantize": (quant.swiglu, lambda gate, up: F.silu(gate) * up, 2),
}


def conversion(
    source: str, format: str, granularity: Granularity, rows: int, columns: int, **fields: Any
) -> Case:
    ours, values, operands = _SOURCES[source]

    def stock(*inputs: Tensor) -> tuple[Tensor, Tensor]:
        return _stock_quantize(values(*inputs), format, granularity)

    def check(results: list[Tensor], args: Args) -> None:
        exact = values(*(operand.float() for operand in args))

        def error(codes: Tensor, scale: Tensor) -> Tensor:
            restored = codes.float().view(scale.numel(), -1) * scale.view(-1, 1)
            return (restored.view_as(exact) - exact).norm()

        if not error(*results) < 1.02 * error(*stock(*args)):
            raise AssertionError("expected no more error than the stock formula makes")

    return Case(
        f"{source} {format} per {granularity} {rows}x{columns}",
        randn("bf16", *[(rows, columns)] * operands),
        partial(ours, format=format, granularity=granularity),
        stock,
        check=check,
        **fields,
    )


CASES = [
    *(
        fp8(scaling, side, side, side, target)
        for side in (8192, 4096)
        for scaling, target in zip(_SCALINGS, (1, 1.05, 1.05), strict=True)
    ),
    *(
        fp8(scaling, 16, 14336, 4096, target)
        for scaling, target in zip(_SCALINGS, (1.1, 1.25, 1.25), strict=True)
    ),
    int8(8192, 8192, 8192, 1.55),
    int8(4096, 4096, 4096, 1.8),
    int8(32, 14336, 4096, 1.3),
    layer("w4a16", 1, 14336, 4096, 1.5),
    layer("w4a16", 16, 14336, 4096, 3),
    layer("w4a16", 64, 14336, 4096, 2.4),
    *(layer("w4a16", m, 14336, 4096, 0.9) for m in (128, 256, 512, 2048, 8192)),
    layer("w8a8", 4096, 4096, 4096, 1.5),
    layer("fp8", 4096, 4096, 4096, 1.4),
    conversion("quantize", "int8", "row", 16384, 4096, target=1.3),
]

UNTUNED = [
    layer("w8a16", 8, 11008, 4096),
    layer("w8a16", 3000, 3584, 3584),
    layer("w4a16", 5, 4864, 896),
    layer("w4a16", 333, 5120, 13824),
    layer("w8a8", 24, 8192, 3072),
    layer("fp8", 1500, 9216, 2304),
    layer("w4a16", 4, 4096, 4096, clock="wall"),
    layer("w4a16", 4, 4096, 4096, clock="wall", interface="graph"),
    *(training(scaling, 16384, 8192, 4096) for scaling in ("row", "tensor", "block")),
    conversion("quantize", "fp8", 128, 6000, 7168),
    conversion("quantize", "fp8", "tensor", 8192, 5120),
    conversion("rms_norm + quantize", "int8", "row", 8192, 5120),
    conversion("swiglu + quantize", "fp8", "row", 4096, 11008),
]
