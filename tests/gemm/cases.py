"""No size is a multiple of a tile's side, so every case has tails."""

from functools import partial

import torch
import torch.nn.functional as F

import hpc_ops
from tests.contract import FLOATS, HALVES, Call, Case

ACTIVATIONS = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
}
BF16, FP16 = (torch.bfloat16,), (torch.float16,)


def stock_linear(input, weight, bias=None, *, activation=None, residual=None):
    out = F.linear(input, weight, bias)
    out = out if residual is None else out + residual
    return ACTIVATIONS[activation](out) if activation else out


def whole(make, *shape):
    """Small whole numbers, whose short products are exact in any order."""
    return make.integers(-2, 3, *shape, dtype=make.dtype).detach()


def _product(ours, stock, name, inputs, dtypes=BF16, **options):
    name = f"{ours.__name__}_{name}"
    return Case(name, inputs, ours, stock, dtypes=dtypes, **options)


linear = partial(_product, hpc_ops.linear, stock_linear)
matmul = partial(_product, hpc_ops.matmul, torch.matmul)
addmm = partial(_product, hpc_ops.addmm, torch.addmm)
mm = partial(_product, hpc_ops.mm, torch.mm)
bmm = partial(_product, hpc_ops.bmm, torch.bmm)
baddbmm = partial(_product, hpc_ops.baddbmm, torch.baddbmm)


class _Widened(torch.autograd.Function):
    """A float32 copy of a product, whose gradient is that of the 16-bit product."""

    @staticmethod
    def forward(ctx, narrow, wide):
        ctx.dtype = narrow.dtype
        return wide.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.to(ctx.dtype), None


def wider(ours, stock, name, inputs):
    """torch cannot differentiate `out_dtype`. The gradients are held to the 16-bit product's."""

    def formula(*args, out_dtype, **keywords):
        if args[-1].dtype == torch.float64:
            return stock(*args, **keywords)
        narrow = stock(*(t.to(args[-1].dtype) for t in args), **keywords)
        if not narrow.is_cuda:
            wide = stock(*(t.detach().float() for t in args), **keywords)
        else:  # cuBLAS sums in the tensor cores too.
            wide = stock(*(t.detach() for t in args), out_dtype, **keywords)
        return _Widened.apply(narrow, wide)

    def widened_inputs(make):
        call = inputs(make)
        return Call(*call.args, **call.kwargs, out_dtype=torch.float32)

    # A call with `out_dtype` is not autocast.
    return _product(ours, formula, f"{name}_to_fp32", widened_inputs, HALVES, skip=["autocast"])


def layer(rows, n, k, *, bias=True, residual=False, **keywords):
    """The sums have unit variance, which is where activations bend."""

    def inputs(make):
        added = {"residual": make(*rows, n)} if residual else {}
        factors = make(*rows, k), make(n, k) * k**-0.5
        return Call(*factors, make(n) if bias else None, **added, **keywords)

    return inputs


def shaped(*shapes, **keywords):
    return lambda make: Call(*(make(*shape) for shape in shapes), **keywords)


def in_majors(majors, m, n, k, batch=()):
    """`majors` has an "r" for each row-major factor, and a "c" for each column-major one."""

    def matrix(make, major, rows, columns):
        return make(*batch, rows, columns) if major == "r" else make(*batch, columns, rows).mT

    return lambda make: Call(matrix(make, majors[0], m, k), matrix(make, majors[1], k, n))


CASES = [
    linear(
        "fused",
        layer((3, 45), 72, 264, residual=True, activation="gelu"),
        FLOATS,
        backend="inductor",
    ),
    linear("plain", layer((136,), 264, 72, bias=False), HALVES, backend="inductor"),
    linear("bias", layer((2, 1, 35), 200, 40), FP16),
    *(linear(name, layer((70,), 40, 24, activation=name), HALVES) for name in ACTIVATIONS),
    linear("residual", layer((70,), 328, 24, bias=False, residual=True)),
    linear("odd_width", layer((7,), 50, 712, residual=True, activation="silu"), FLOATS),
    linear("odd_depth", layer((257,), 17, 5), FLOATS),
    linear("one_row", layer((), 72, 264), FLOATS),
    linear("frozen_weight", lambda make: Call(make(17, 24), make(40, 24).detach(), make(40))),
    linear("transposed_weight", lambda make: Call(make(17, 24), make(24, 40).mT)),
    linear("vector_weight", shaped((3, 17, 24), (24,))),
    linear("scalar_bias", shaped((17, 24), (40, 24), ())),
    linear("matrix_bias", shaped((17, 24), (40, 24), (17, 1))),
    linear(
        "broadcast_residual",
        lambda make: Call(make(3, 17, 24), make(40, 24), residual=make(17, 40)),
    ),
    linear(
        "fp32_residual",
        lambda make: Call(
            make(17, 24),
            make(40, 24),
            residual=make(17, 40, dtype=torch.float32),
            activation="silu",
        ),
    ),
    *(
        matmul(majors, in_majors(majors, 136, 72, 264), FLOATS)
        for majors in ("rr", "rc", "cr", "cc")
    ),
    matmul("batched", in_majors("cr", 72, 40, 24, batch=(3,)), backend="aot_eager"),
    matmul("broadcast", shaped((2, 1, 17, 24), (3, 24, 40))),
    # Without grad this is another product, the next but one, so its plans have other names.
    matmul("shared_left", shaped((17, 24), (3, 24, 40)), skip=["plans", "portable"]),
    matmul("shared_right", shaped((3, 17, 24), (1, 24, 40))),
    matmul("frozen_shared_left", lambda make: Call(make(17, 24).detach(), make(3, 24, 40))),
    matmul("matrix_vector", shaped((3, 17, 24), (24,))),
    matmul("vector_matrix", shaped((24,), (3, 24, 40))),
    matmul("dot", shaped((264,), (264,))),
    addmm("scaled", shaped((70, 72), (70, 264), (264, 72), beta=-0.5, alpha=0.25), FLOATS),
    addmm("row", shaped((40,), (17, 24), (24, 40), alpha=2)),
    addmm("scaled_row", shaped((1, 40), (17, 24), (24, 40), beta=3)),
    addmm("column", shaped((17, 1), (17, 24), (24, 40))),
    mm("plain", shaped((70, 264), (264, 72)), FLOATS),
    bmm("plain", in_majors("rr", 70, 40, 24, batch=(3,)), FLOATS),
    bmm("tiny", in_majors("rc", 2, 2, 2, batch=(300,)), FLOATS),
    baddbmm("scaled", shaped((5, 17, 9), (5, 17, 24), (5, 24, 9), beta=-0.5, alpha=0.25), FLOATS),
    baddbmm("row", shaped((1, 1, 40), (3, 17, 24), (3, 24, 40))),
    baddbmm("shared_addend", shaped((17, 40), (3, 17, 24), (3, 24, 40))),
    wider(hpc_ops.mm, torch.mm, "plain", shaped((70, 264), (264, 72))),
    wider(hpc_ops.bmm, torch.bmm, "plain", shaped((3, 17, 23), (3, 23, 41))),
    wider(hpc_ops.addmm, torch.addmm, "scaled", shaped((70, 72), (70, 40), (40, 72), beta=2)),
    # Several waves and bands of tiles, with fewer steps along K than the epilogue has drains.
    linear("waves", layer((4500,), 1544, 136, residual=True, activation="gelu"), large=True),
    linear("long_sum", layer((200,), 264, 8200, residual=True), FP16, large=True),
    matmul("waves_cr", in_majors("cr", 2312, 2056, 840), large=True),
    matmul("many_batches", in_majors("rc", 136, 264, 72, batch=(70,)), FP16, large=True),
]
