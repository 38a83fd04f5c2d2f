"""Runs a sparse product by its plan."""

import math
from typing import Any

import torch
from torch import Tensor

from hpc_ops.gemm.execution import run_product
from hpc_ops.gemm.operands import CACHE_LINE_BYTES, Operand, allows_tf32, describe, repacked
from hpc_ops.gemm.product import product as dense_product
from hpc_ops.quant.problem import TYPE_CODES
from hpc_ops.runtime.activations import ACTIVATIONS
from hpc_ops.runtime.errors import bad_argument, check_dtype
from hpc_ops.runtime.layout import PACK_BYTES, aligned_copy, round_up
from hpc_ops.runtime.library import launch
from hpc_ops.runtime.prepared import Kernel
from hpc_ops.runtime.routing import FLOAT_DTYPES
from hpc_ops.sparse.structured.call import Call
from hpc_ops.sparse.structured.conversion import expand_op
from hpc_ops.sparse.structured.epilogue import NAME
from hpc_ops.sparse.structured.layout import DTYPES, check_sides, stored_layout
from hpc_ops.sparse.structured.planning import planner

_WORD_BYTES = 4
# From here on, a sum of INT8 products could overflow 32 bits.
_INT8_COLUMN_LIMIT = 2**18 - 2


def prepare(out: Tensor, *args: Any) -> Kernel:
    call = Call(*args)
    x, n, k, algorithm = call.input, call.rows, call.columns, call.algorithm
    terms = {"alpha": call.alphas, "bias": call.bias, "beta": call.betas}
    check_dtype(NAME, "input", x, *DTYPES)
    for name, term in terms.items():
        if term is not None:
            check_dtype(NAME, name, term, *FLOAT_DTYPES)
    if x.dtype == torch.int8 and k > _INT8_COLUMN_LIMIT:
        expected = f"have at most {_INT8_COLUMN_LIMIT} columns, so that INT32 holds its sums"
        raise bad_argument(NAME, "weight", expected, k)
    if out.numel() == 0 or k == 0:
        return _without_sums
    is_batched = call.has_many_weights or any(t is not None and t.dim() > 1 for t in terms.values())
    batch = x.shape[0] if is_batched else 1
    m, device, is_fp32 = out.numel() // (batch * n), x.get_device(), x.dtype == torch.float32
    check_sides(NAME, batch, m, n, k)
    problem = (batch, m, n, k), x.dtype, stored_layout(call.values).pattern, call.has_many_weights
    words = round_up(k * x.itemsize, PACK_BYTES) // _WORD_BYTES
    own, copied = (
        describe(
            x.shape, x.stride(), aligned, (batch, m, k), itemsize=x.itemsize, transposable=False
        )
        for aligned in (k * x.itemsize % PACK_BYTES == 0, False)
    )
    own_layout, copied_layout = _in_words(own, x.itemsize), _in_words(copied, x.itemsize)
    stride_bytes = (own.layout.stride | own.layout.batch_stride) * x.itemsize | CACHE_LINE_BYTES
    alignment = 0 if own.copied_elements else stride_bytes & -stride_bytes
    alpha_form, bias_form, beta_form = map(_form, terms.values())
    upper_bound = math.inf if call.upper_bound is None else call.upper_bound
    rest = (
        *((batch, m, n, words), call.has_many_weights),
        *(TYPE_CODES[x.dtype], TYPE_CODES[out.dtype], ACTIVATIONS[call.activation].code),
        *(call.threshold, upper_bound, call.gelu_scale),
    )

    def kernel(out: Tensor, args: tuple[Any, ...]) -> None:
        x, values, metadata, bias, residual, alphas, betas, _, _, alpha, beta = args[:11]
        readable = 0 if x.data_ptr() % PACK_BYTES else alignment
        chosen = planner(device, algorithm, *problem, is_fp32 and allows_tf32(), readable).config
        if chosen is None:
            return _as_dense(out, Call(*args))
        if chosen.repacks:
            rows = repacked(device, (x.detach(), copied))[0], copied_layout
        else:
            rows = x, own_layout
        if residual is not None:
            residual = aligned_copy(residual) if betas is not None or beta else None
        product = (
            *(rows, aligned_copy(values), aligned_copy(metadata), residual, out),
            *((alphas, *alpha_form, alpha), (bias, *bias_form, 0.0), (betas, *beta_form, beta)),
            *rest,
        )
        launch(chosen.launcher, device, product, *chosen.fields)

    return kernel


def _form(term: Tensor | None) -> tuple[int, ...]:
    """The type and the strides of a `Term` of csrc/sparse/structured/product.h."""
    return (0, 0, 0) if term is None else (TYPE_CODES[term.dtype], *(0, *term.stride())[-2:])


def _in_words(operand: Operand, itemsize: int) -> tuple[int, int, bool]:
    stride, batch_stride, _ = operand.layout
    return stride * itemsize // _WORD_BYTES, batch_stride * itemsize // _WORD_BYTES, True


@torch.no_grad()
def _without_sums(out: Tensor, args: tuple[Any, ...]) -> None:
    out.copy_(Call(*args).finished(torch.zeros_like(out, dtype=torch.float32)))


@torch.no_grad()
def _as_dense(out: Tensor, call: Call) -> None:
    x, bias, residual = call.input, call.bias, call.residual
    weight = expand_op(call.values, call.metadata, call.rows, call.columns)
    has_plain_bias = bias is None or (bias.dim() == 1 and bias.dtype == out.dtype)
    wider = None if out.dtype == x.dtype else out.dtype
    if call.ending.is_plain and has_plain_bias and call.alphas is None and call.betas is None:
        options = call.alpha, call.beta, call.activation, False, wider, None
        run_product((out, None), x, weight, bias, residual, *options)
    else:
        sums, _ = dense_product(x, weight, None, None, 1.0, 1.0, None, False, torch.float32, None)
        out.copy_(call.finished(sums))
