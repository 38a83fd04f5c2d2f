"""A linear layer whose three products, one forward and two backward, are in FP8."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.types import Device
from torch.utils.flop_counter import register_flop_formula

from hpc_ops import gemm
from hpc_ops.gemm.epilogue_gradient import epilogue_gradient
from hpc_ops.quant import launches, reference
from hpc_ops.quant.conversion import empty_parts
from hpc_ops.quant.formats import FP8, PER_ROW, PER_TENSOR, Block, granularity_of, row_count
from hpc_ops.quant.functions import fake_quantize, quantize, quantize_with_transpose
from hpc_ops.quant.layer import linear
from hpc_ops.quant.product import product
from hpc_ops.runtime.errors import bad_argument, check_choice, check_dtype, check_shape
from hpc_ops.runtime.holders import planned_among, run
from hpc_ops.runtime.op import Gradient, Op
from hpc_ops.runtime.routing import lowered

_NAME = "quant.fp8_linear"


class _Scaling(NamedTuple):
    """Each product scales its factors afresh, along its own sums."""

    activations: Block
    weight: Block
    # Under one scale, gradients need e5m2's range more than e4m3's digits.
    gradient_format: str


_SCALINGS = {
    "row": _Scaling(PER_ROW, PER_ROW, "fp8"),
    "tensor": _Scaling(PER_TENSOR, PER_TENSOR, "fp8_e5m2"),
    "block": _Scaling((1, 128), (128, 128), "fp8"),
}


@planned_among()
def fp8_linear(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *, scaling: str = "row"
) -> Tensor:
    """`F.linear` of float tensors, with the factors of all three products rounded to FP8.

    `scaling` is "row", "tensor" or "block". The weight may be wider than the input.
    """
    (x,) = lowered(input)
    return run(_NAME, _op, x.dtype, x, weight, None if bias is None else bias.to(x.dtype), scaling)


class Fp8Linear(torch.nn.Linear):
    """`torch.nn.Linear` that trains in FP8. Its parameters and its state dict stay as they are."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        scaling: str = "row",
    ) -> None:
        check_choice("quant.Fp8Linear", "scaling", scaling, tuple(_SCALINGS))
        super().__init__(in_features, out_features, bias, device, dtype)
        self.scaling = scaling

    @classmethod
    def from_float(cls, layer: torch.nn.Linear, *, scaling: str = "row") -> "Fp8Linear":
        """A layer that shares the given one's parameters."""
        if getattr(layer, "activation", None):
            raise bad_argument("quant.Fp8Linear", "layer", "have no fused activation", layer)
        made = cls(layer.in_features, layer.out_features, device="meta", scaling=scaling)
        made.weight, made.bias = layer.weight, layer.bias
        return made.train(layer.training)

    def forward(self, input: Tensor) -> Tensor:
        return fp8_linear(input, self.weight, self.bias, scaling=self.scaling)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, scaling={self.scaling!r}"


def _outputs(x: Tensor, weight: Tensor, bias: Tensor | None, scaling: str) -> Tensor:
    check_choice(_NAME, "scaling", scaling, _SCALINGS)
    for name, factor in (("input", x), ("weight", weight)):
        if factor.itemsize == 1 or not factor.is_floating_point():
            raise bad_argument(_NAME, name, "hold floats of 16 bits or more", factor.dtype)
    if weight.dim() != 2 or not x.dim() or x.shape[-1] != weight.shape[1]:
        expected = f"be a matrix as wide as `input`, which has shape {list(x.shape)}"
        raise bad_argument(_NAME, "weight", expected, f"shape {list(weight.shape)}")
    if bias is not None:
        check_dtype(_NAME, "bias", bias, x.dtype)
        check_shape(_NAME, "bias", bias, weight.shape[:1])
    return x.new_empty(*x.shape[:-1], weight.shape[0])


def _kernel(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, scaling: str) -> None:
    x_block, block, _ = _SCALINGS[scaling]
    parts = empty_parts(weight, FP8.dtype, block, True)
    launches.quantize(weight, parts, block, FP8.dtype)
    options = x_block, block, 0, FP8.dtype, None, x.dtype, x.dtype, None
    product.kernel(out, x, None, None, *parts, bias, None, *options)


def _reference(x: Tensor, weight: Tensor, bias: Tensor | None, scaling: str) -> Tensor:
    """Its own gradients pass straight through, and round nothing."""
    wide = torch.promote_types(x.dtype, torch.float32)
    left, right = (
        reference.fake_quantize(factor.to(wide), None, None, FP8.dtype, block, True)
        for factor, block in zip((x, weight), _SCALINGS[scaling][:2], strict=True)
    )
    with reference.without_autocast(x):
        total = left @ right.mT
    return (total if bias is None else total + bias).to(x.dtype)


def _save(ctx: Any, inputs: Any, _: Tensor) -> None:
    x, weight, _bias, ctx.scaling = inputs
    needs = ctx.needs_input_grad
    ctx.weight_dtype = weight.dtype
    ctx.save_for_backward(x if needs[1] else None, weight if needs[0] else None)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    x, weight = ctx.saved_tensors
    x_block, block, format = _SCALINGS[ctx.scaling]
    along, over_weight = granularity_of(x_block), granularity_of(block)
    rows = _as_matrix(grad)
    x_grad = weight_grad = bias_grad = None
    if torch.is_grad_enabled():  # Higher derivatives take dense products, which have their own.
        if weight is not None:
            rounded = fake_quantize(weight, "fp8", over_weight).to(grad.dtype)
            x_grad = gemm.matmul(rows, rounded)
        if x is not None:
            weight_grad = gemm.matmul(rows.mT, fake_quantize(_as_matrix(x), "fp8", along))
    elif x is not None:
        straight, turned = quantize_with_transpose(rows, format, along)
        columns = quantize(_as_matrix(x).mT, "fp8", along)
        weight_grad = linear(turned, columns, out_dtype=ctx.weight_dtype)
        if weight is not None:
            x_grad = linear(straight, quantize(weight.mT, "fp8", over_weight))
    elif weight is not None:
        x_grad = linear(quantize(rows, format, along), quantize(weight.mT, "fp8", over_weight))
    if x_grad is not None:
        x_grad = x_grad.view(*grad.shape[:-1], x_grad.shape[-1])
    if ctx.needs_input_grad[2]:
        _, bias_grad = epilogue_gradient.in_backward(grad, None, None, True)
    return x_grad, weight_grad, bias_grad, None


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(row_count(tensor), tensor.shape[-1])


_op = Op(
    "fp8_linear(Tensor input, Tensor weight, Tensor? bias, str scaling) -> Tensor",
    outputs=_outputs,
    kernel=_kernel,
    reference=_reference,
    gradient=Gradient(_save, _backward),
)


@register_flop_formula(torch.ops.hpc_ops.fp8_linear)
def _flops(x_shape: torch.Size, weight_shape: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * x_shape.numel() * weight_shape[0]
