"""Convolutions, against cuDNN with `benchmark=True`."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import hpc_ops
from benchmarks.runner.case import DTYPES, PASSES, Args, Case, Function
from benchmarks.sweeps.conv_layers import Layer
from hpc_ops.profiling.accuracy import assert_accurate, upcast
from hpc_ops.runtime.activations import ACTIVATIONS

_FORMATS = {"nchw": torch.contiguous_format, "nhwc": torch.channels_last}
_DTYPES = DTYPES | {"tf32": torch.float32}
_PEAK_SCALES = {"tf32": 1 / 2, "fp32": 1 / 6}


def _cudnn(dtype: str, benchmark: bool = True) -> Function:
    flags = torch.backends.cudnn.flags
    return partial(flags, enabled=True, benchmark=benchmark, allow_tf32=dtype == "tf32")


def _check(stock: Function, dtype: str, backward: bool, results: list[Tensor], args: Args) -> None:
    """The runner's own check, but with no search for the fastest way to compute the oracle."""

    def step(*inputs: Tensor) -> list[Tensor]:
        if not backward:
            return [stock(*inputs)]
        *leaves, upstream = inputs
        out = stock(*leaves)
        return [out, *torch.autograd.grad(out, leaves, upstream)]

    inputs = (*args[:-1], *args[-1]) if backward else args
    with _cudnn("fp32", benchmark=False)():
        exact = step(*(upcast(tensor.contiguous()) for tensor in inputs))
    assert_accurate(results, step(*(map(_to_tf32, inputs) if dtype == "tf32" else inputs)), exact)


def _to_tf32(tensor: Tensor) -> Tensor:
    """cuDNN may round its factors, and does so for some shapes only."""
    bits = tensor.detach().view(torch.int32) + 0x1000 & ~0x1FFF
    return bits.view(torch.float32).requires_grad_(tensor.requires_grad)


def _upstream(make: Callable[[], Tensor], inputs: Args) -> list[Tensor]:
    with inputs[0].device:
        return [make()]


def _in_nchw(stock: Function, x: Tensor, weight: Tensor, *rest: Tensor) -> Tensor:
    """Reads the same memory as if it were NCHW, so that the time includes no conversion."""
    out = stock(*(t.permute(0, 2, 3, 1).flatten().view(t.shape) for t in (x, weight)), *rest)
    batch, filters, height, width = out.shape
    return out.view(batch, height, width, filters).permute(0, 3, 1, 2)


def conv2d(
    batch: int,
    layer: Layer,
    backward: bool,
    target: float | None = None,
    *,
    dtype: str = "bf16",
    layout: str = "nhwc",
    activation: str | None = None,
    residual: bool = False,
) -> Case:
    channels, filters, side, kernel, stride, groups, biased = layer
    x_shape, y_shape = (batch, channels, side, side), (batch, filters, *[layer.out_side] * 2)
    weight_shape = filters, channels // groups, kernel, kernel
    depth = channels // groups * kernel**2

    def make(*shape: int, scale: float = 1) -> Tensor:
        tensor = torch.randn(shape, dtype=_DTYPES[dtype]) * scale
        return tensor.to(memory_format=_FORMATS[layout]) if len(shape) == 4 else tensor

    def inputs() -> Args:
        tensors = [make(*x_shape), make(*weight_shape, scale=depth**-0.5)]
        tensors += [make(*shape) for shape in [(filters,)] * biased + [y_shape] * residual]
        return tuple(tensor.requires_grad_(backward) for tensor in tensors)

    def call(function: Callable[..., Tensor], *tensors: Tensor, **fused: object) -> Tensor:
        bias = tensors[2] if biased else None
        return function(*tensors[:2], bias, stride, layer.padding, 1, groups, **fused)

    def ours(*tensors: Tensor) -> Tensor:
        added = tensors[-1] if residual else None
        return call(hpc_ops.conv2d, *tensors, activation=activation, residual=added)

    def stock(*tensors: Tensor) -> Tensor:
        out = call(F.conv2d, *tensors)
        return ACTIVATIONS[activation].stock(out + tensors[-1] if residual else out)

    name = "+".join(filter(None, ("conv2d", "add" * residual, activation)))
    precision = dtype if dtype == "tf32" else str(DTYPES[dtype]).removeprefix("torch.")
    has_rival_format = groups == channels > 1 and layout == "nhwc" and not residual
    return Case(
        f"{name} {PASSES[backward]} {precision} {layout} N{batch} {layer}",
        inputs,
        ours,
        stock,
        peers={"eager(nchw)": partial(_in_nchw, stock)} if has_rival_format else {},
        target=target,
        backward=backward,
        flops=2 * torch.Size(y_shape).numel() * depth * (3 if backward else 1),
        peak_scale=_PEAK_SCALES.get(dtype, 1),
        check=partial(_check, stock, dtype, backward),
        upstream=partial(_upstream, partial(make, *y_shape)),
        context=_cudnn(dtype),
    )


def causal(batch: int, channels: int, length: int, taps: int, layout: str, backward: bool) -> Case:
    """A state-space model's short filter. `layout` is "ncl" or "nlc"."""

    def make() -> Tensor:
        shape = (batch, channels, length) if layout == "ncl" else (batch, length, channels)
        tensor = torch.randn(shape, dtype=torch.bfloat16)
        return tensor if layout == "ncl" else tensor.mT

    def inputs() -> Args:
        filters = (torch.randn(s, dtype=torch.bfloat16) for s in ((channels, 1, taps), channels))
        return tuple(tensor.requires_grad_(backward) for tensor in (make(), *filters))

    def stock(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.silu(F.conv1d(x, weight, bias, padding=taps - 1, groups=channels)[..., :length])

    sizes = f"N{batch} C{channels} L{length} x{taps}"
    return Case(
        f"causal conv1d+silu {PASSES[backward]} bfloat16 {layout} {sizes}",
        inputs,
        partial(hpc_ops.conv1d, padding="causal", groups=channels, activation="silu"),
        stock,
        backward=backward,
        check=partial(_check, stock, "bf16", backward),
        upstream=partial(_upstream, make),
        context=_cudnn("bf16"),
    )


# A batch, a layer, and the targets of the forward pass and of both.
_DENSE = (
    (128, Layer(3, 64, 224, 7, 2), 5, 4),
    (128, Layer(64, 64, 56, 3), 1.3, 1.3),
    (128, Layer(256, 256, 14, 3), 1, 1),
    (128, Layer(256, 64, 56), 1, 1.1),
    (16, Layer(320, 320, 64, 3), 1, 1),
    (128, Layer(128, 128, 56, 3, groups=32), 2, 2),
)
_DEPTHWISE = (
    (128, Layer(144, 144, 56, 3, groups=144), 1.35, 1.8),
    (128, Layer(96, 96, 56, 7, groups=96), 3, 3.5),
    (128, Layer(384, 384, 14, 7, groups=384), 3, 3.5),
    (32, Layer(128, 128, 56, 31, groups=128), 14, 25),
)
_FP32 = Layer(128, 128, 28, 3)
_BOTH = False, True

CASES = [
    case
    for backward in _BOTH
    for case in (
        *(conv2d(n, layer, backward, aims[backward]) for n, layer, *aims in (*_DENSE, *_DEPTHWISE)),
        conv2d(64, _FP32, backward, (1.6, 1.5)[backward], dtype="fp32"),
        conv2d(64, _FP32, backward, 1, dtype="tf32"),
    )
]

UNTUNED = [
    case
    for backward in _BOTH
    for case in (
        *(conv2d(n, layer, backward, layout="nchw") for n, layer, *_ in _DEPTHWISE),
        conv2d(48, Layer(192, 192, 20, 3, biased=True), backward, activation="relu", residual=True),
        conv2d(24, Layer(96, 160, 38, 3, 2), backward, dtype="fp16", layout="nchw"),
        conv2d(32, Layer(160, 320, 19), backward, dtype="tf32", layout="nchw"),
        conv2d(64, Layer(3, 768, 224, 16, 16, biased=True), backward),
        conv2d(2, Layer(80, 80, 33, 3, biased=True), backward, dtype="fp16", activation="silu"),
        causal(8, 2048, 4096, 4, "ncl", backward),
        causal(8, 2048, 4096, 4, "nlc", backward),
    )
]
