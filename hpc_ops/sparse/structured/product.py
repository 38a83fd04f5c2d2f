"""The op behind `sparse.linear`. Its gradients are dense products; the values take their share."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from hpc_ops.gemm.epilogue_gradient import epilogue_gradient
from hpc_ops.gemm.product import product as dense_product
from hpc_ops.gemm.product import weight_gradient
from hpc_ops.runtime.activations import ACTIVATIONS
from hpc_ops.runtime.errors import bad_argument, check_choice, check_dtype, check_shape
from hpc_ops.runtime.op import Gradient
from hpc_ops.runtime.prepared import PreparedOp
from hpc_ops.sparse.structured.call import Call
from hpc_ops.sparse.structured.conversion import expand_op, gather_op
from hpc_ops.sparse.structured.epilogue import NAME, Ending
from hpc_ops.sparse.structured.execution import prepare
from hpc_ops.sparse.structured.layout import DTYPES, check_compressed, stored_layout

_TENSORS = 7


def _outputs(*args: Any) -> Tensor:
    call = Call(*args)
    x, n, k = call.input, call.rows, call.columns
    check_compressed(NAME, call.values, call.metadata, n, k)
    shape, weight_shape = [*x.shape], [*call.values.shape[:-5], n, k]
    if not shape or shape[-1] != k:
        expected = f"end in size {k}, since `weight` has shape {weight_shape}"
        raise bad_argument(NAME, "input", expected, f"shape {shape}")
    if call.has_many_weights and (len(shape) != 3 or shape[0] != weight_shape[0]):
        expected = f"be a matrix, or one for each matrix in {weight_shape}"
        raise bad_argument(NAME, "input", expected, f"shape {shape}")
    check_dtype(NAME, "input", x, call.values.dtype)
    allowed = DTYPES if x.dtype == torch.int8 else tuple(dict.fromkeys((x.dtype, torch.float32)))
    check_choice(NAME, "out_dtype", call.out_dtype, allowed)
    shape[-1] = n
    for name, term in (("bias", call.bias), ("alpha", call.alphas), ("beta", call.betas)):
        if term is not None:
            if not term.is_floating_point():
                raise bad_argument(NAME, name, "have a float dtype", term.dtype)
            is_batched = term.dim() == 2 and len(shape) == 3
            check_shape(NAME, name, term, (shape[0], n) if is_batched else (n,))
    if call.residual is not None:
        check_dtype(NAME, "residual", call.residual, call.out_dtype)
        check_shape(NAME, "residual", call.residual, tuple(shape))
    call.ending.check()
    return x.new_empty(*shape, dtype=call.out_dtype)


def _save(ctx: Any, args: Any, out: Tensor) -> None:
    call = Call(*args)
    ctx.options, ctx.dtype = args[_TENSORS:], call.input.dtype
    ctx.pattern = stored_layout(call.values).pattern
    keeps_output = call.ending.is_plain and not ACTIVATIONS[call.activation].saves_input
    # Otherwise backward redoes the product, and needs all that went into it.
    if keeps_output and call.alphas is None and call.betas is None:
        x = call.input if call.values.requires_grad else None
        call = call._replace(input=x, residual=None)  # type: ignore[arg-type]
    ctx.save_for_backward(*call[:_TENSORS], out if keeps_output and call.activation else None)


def _redone(call: Call, **changes: Any) -> Tensor:
    return product.in_backward(*call._replace(algorithm=None, **Ending()._asdict(), **changes))


def _before_activation(call: Call, grad: Tensor, out: Tensor | None) -> Tensor:
    if call.activation is None:
        return grad
    if call.ending.is_plain:
        saved = _redone(call) if out is None else out
        return epilogue_gradient.in_backward(grad, saved, call.activation, False)[0]
    # Rounded to 16 bits, a sum could cross the threshold or the bound.
    wide = torch.promote_types(grad.dtype, torch.float32)
    residual = None if call.residual is None else call.residual.to(wide)
    total = _redone(call, residual=residual, out_dtype=wide)
    return call.ending.gradient(grad.to(wide), total).to(grad.dtype)


def _term_gradient(products: Tensor, term: Any) -> Tensor:
    if term.dim() == 2:
        return products.sum(1, dtype=torch.promote_types(products.dtype, term.dtype)).to(term.dtype)
    products = products.to(torch.promote_types(products.dtype, term.dtype))
    return epilogue_gradient.in_backward(products, None, None, True)[1].to(term.dtype)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    *tensors, out = ctx.saved_tensors
    call, needs = (
        Call(*tensors, *ctx.options),
        dict(zip(Call._fields, ctx.needs_input_grad, strict=False)),
    )
    grads: dict[str, Tensor] = {}
    grad = _before_activation(call, grad, out)
    wide = torch.promote_types(grad.dtype, torch.float32)
    if needs["bias"]:
        grads["bias"] = _term_gradient(grad, call.bias)
    if needs["residual"]:
        is_unscaled = call.betas is None and call.beta == 1
        grads["residual"] = grad if is_unscaled else (grad * call.residual_scale).to(grad.dtype)
    if needs["betas"] and call.residual is not None:
        grads["betas"] = _term_gradient(grad.to(wide) * call.residual, call.betas)
    if needs["alphas"]:
        bare = dict.fromkeys(("bias", "residual", "alphas", "betas"))
        sums = _redone(call, **bare, alpha=1.0, out_dtype=wide)
        grads["alphas"] = _term_gradient(grad * sums, call.alphas)
    if needs["input"] or needs["values"]:
        alpha = call.alpha if call.alphas is None else 1.0
        grad = (grad if call.alphas is None else grad * call.sum_scale).to(ctx.dtype)
    if needs["input"]:
        weight = expand_op.in_backward(call.values, call.metadata, call.rows, call.columns)
        plain = None, None, alpha, 1.0, None, False, None, None
        grads["input"], _ = dense_product.in_backward(grad, weight.mT, *plain)
    if needs["values"]:
        row_major = (1,) * (2 + call.has_many_weights)
        dense = weight_gradient(grad, call.input, row_major, alpha, None)
        grads["values"] = gather_op.in_backward(dense, call.metadata, ctx.pattern)
    return tuple(map(grads.get, Call._fields))


product = PreparedOp(
    "sparse24_linear(Tensor input, Tensor values, Tensor metadata, Tensor? bias, Tensor? residual, "
    "Tensor? alphas, Tensor? betas, SymInt rows, SymInt columns, float alpha, float beta, "
    "str? activation, float threshold, float? upper_bound, float gelu_scale, ScalarType out_dtype, "
    "str? algorithm) -> Tensor",
    outputs=_outputs,
    prepare=prepare,
    reference=lambda *args: Call(*args).reference(),
    gradient=Gradient(_save, _backward),
    varying=("alpha", "beta"),
)


@register_flop_formula(torch.ops.hpc_ops.sparse24_linear)
def _flops(x_shape: torch.Size, *args: Any, **_: Any) -> int:
    """The products that are made: half of a dense layer's."""
    return x_shape.numel() * args[_TENSORS - 1]
