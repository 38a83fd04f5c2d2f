import math

import torch
import torch.nn.functional as F

import hpc_ops
from tests.contract import FLOATS, Call, Case

# Not a whole number of packs, and longer than a block's share.
ODD = (37, 531)
SPECIAL = [
    0.0,
    -0.0,
    1e-30,
    5.5,
    -5.5,
    20,
    -20,
    200,
    -200,
    6e4,
    -6e4,
    math.inf,
    -math.inf,
    math.nan,
]


def channels_last(make, *shape):
    return make(*shape).contiguous(memory_format=torch.channels_last)


def stock_swiglu(gate, up=None):
    if up is None:
        gate, up = gate.chunk(2, -1)
    return F.silu(gate) * up


def stock_geglu(gate, up, approximate="none"):
    return F.gelu(gate, approximate=approximate) * up


def stock_axpby(a, x, b, y):
    return a * x + b * y


def activation_cases(name, ours, stock, **options):
    yield Case(name, lambda make: Call(3 * make(*ODD), **options), ours, stock)
    yield Case(
        f"{name}_special_values",
        lambda make: Call(make.tensor(SPECIAL), **options),
        ours,
        stock,
        skip=["layouts", "opcheck", "graph", "stream"],  # They add nothing to the case above.
    )


def is_dropout_of(result, x, p):
    kept = result != 0
    assert result.dtype == x.dtype
    torch.testing.assert_close(result, (x.float() * kept / (1 - p)).to(x.dtype))
    assert abs(kept.float().mean() - (1 - p)) < 5 * math.sqrt(p * (1 - p) / x.numel())
    if result.requires_grad:
        ones = torch.ones_like(result, memory_format=torch.contiguous_format)
        (gradient,) = torch.autograd.grad(result, x, ones, retain_graph=True)
        torch.testing.assert_close(gradient, (kept / (1 - p)).to(x.dtype))


def transposing(name, inputs, **options):
    return Case(
        f"transpose_{name}", inputs, hpc_ops.transpose_copy, torch.transpose_copy, **options
    )


def adding(name, inputs, **options):
    return Case(f"add_{name}", inputs, hpc_ops.add, torch.add, **options)


def casting(target):
    return Case(
        f"cast_to_{str(target).removeprefix('torch.')}",
        lambda make: Call(channels_last(make, 3, 37, 5, 7), target),
        hpc_ops.cast,
        torch.Tensor.to,
        exact=lambda x, _: x + 0,
        dtypes=tuple(dtype for dtype in FLOATS if dtype != target),
    )


def overwriting(ours, stock):
    return Case(
        f"{ours.__name__}_in_place",
        lambda make: Call(make(*ODD), inplace=True),
        ours,
        stock,
        mutates=[0],
        backend="aot_eager",
    )


CASES = [
    *activation_cases("relu", hpc_ops.relu, F.relu),
    *activation_cases("sigmoid", hpc_ops.sigmoid, torch.sigmoid),
    *activation_cases("gelu", hpc_ops.gelu, F.gelu),
    *activation_cases("gelu_tanh", hpc_ops.gelu, F.gelu, approximate="tanh"),
    *activation_cases("silu", hpc_ops.silu, F.silu),
    overwriting(hpc_ops.relu, F.relu),
    overwriting(hpc_ops.silu, F.silu),
    Case(
        "relu_channels_last",
        lambda make: Call(channels_last(make, 3, 40, 6, 7)),
        hpc_ops.relu,
        F.relu,
    ),
    Case("gelu_scalar", lambda make: Call(make()), hpc_ops.gelu, F.gelu),
    Case("gelu_empty", lambda make: Call(make(3, 0, 5)), hpc_ops.gelu, F.gelu),
    Case(
        "swiglu_halves",
        lambda make: Call(*make(3, 19, 528).chunk(2, -1)),
        hpc_ops.swiglu,
        stock_swiglu,
    ),
    Case(
        "swiglu_joined",
        lambda make: Call(make(3, 19, 528)),
        hpc_ops.swiglu,
        stock_swiglu,
        backend="aot_eager",
    ),
    Case("swiglu_joined_odd", lambda make: Call(make(2 * 2051)), hpc_ops.swiglu, stock_swiglu),
    Case(
        "swiglu_broadcast",
        lambda make: Call(make(9, 1, 24), make(5, 24, dtype=torch.float32)),
        hpc_ops.swiglu,
        stock_swiglu,
        same_strides=False,
    ),
    Case("geglu", lambda make: Call(make(*ODD), make(*ODD)), hpc_ops.geglu, stock_geglu),
    Case(
        "geglu_tanh",
        lambda make: Call(make(*ODD), make(*ODD), "tanh"),
        hpc_ops.geglu,
        stock_geglu,
    ),
    adding("alike", lambda make: Call(make(*ODD), make(*ODD), alpha=-0.3)),
    adding("bias", lambda make: Call(make(5, 11, 264), make(264))),
    adding("outer", lambda make: Call(make(37, 1), make(1, 72), alpha=2)),
    adding("channels", lambda make: Call(make(6, 1, 1), channels_last(make, 3, 6, 5, 7))),
    adding("number", lambda make: Call(make(*ODD), 2.5, alpha=3)),
    adding("scalar", lambda make: Call(make(dtype=torch.float32), make(*ODD))),
    adding("fp16", lambda make: Call(make(*ODD), make(531, dtype=torch.float16))),
    adding("fp32", lambda make: Call(make(*ODD), make(*ODD, dtype=torch.float32))),
    adding("turned", lambda make: Call(channels_last(make, 2, 64, 8, 12), make(2, 64, 8, 12))),
    adding("turned_fp32", lambda make: Call(make(96, 64), make(64, 96, dtype=torch.float32).T)),
    adding("turned_28", lambda make: Call(make(2, 256, 4, 28), channels_last(make, 2, 256, 4, 28))),
    adding("turned_square", lambda make: Call(make(256, 256), make(256, 256).T)),
    adding("short_runs", lambda make: Call(make(3, 20, 7, 7), make(20, 1, 1))),
    adding("crosswise", lambda make: Call(make(1032, 1040), make(1040, 1032).T), large=True),
    Case("axpby", lambda make: Call(0.9, make(*ODD), 0.1, make(*ODD)), hpc_ops.axpby, stock_axpby),
    Case(
        "axpby_broadcast",
        lambda make: Call(0.5, make(7, 1, 96), -3, make(13, 96)),
        hpc_ops.axpby,
        stock_axpby,
    ),
    *map(casting, FLOATS),
    Case(
        "fill",
        lambda make: Call(make(*ODD), 0.1),
        hpc_ops.fill_,
        torch.Tensor.fill_,
        mutates=[0],
    ),
    transposing("packed", lambda make: Call(make(264, 200), 0, 1)),
    transposing("odd", lambda make: Call(make(131, 1101), 1, 0)),
    transposing("batched", lambda make: Call(make(2, 40, 3, 72), 1, -1)),
    transposing("heads", lambda make: Call(make(2, 19, 3, 64), 1, 2)),
    transposing("few_rows", lambda make: Call(make(2, 3, 1000), 1, 2)),
    transposing("few_columns", lambda make: Call(make(2, 1000, 3), 1, 2)),
    transposing("few_columns_odd", lambda make: Call(make(2, 12001, 3), 1, 2)),
    transposing("short_first", lambda make: Call(make(3, 500, 403), 0, 2), large=True),
    transposing("short_last", lambda make: Call(make(500, 403, 3), 0, 2), large=True),
    transposing("small_matrices", lambda make: Call(make(701, 5, 7), 1, 2)),
    transposing("nothing", lambda make: Call(make(100), 0, 0)),
    Case("dropout", lambda make: Call(make(*ODD), 0.3), hpc_ops.dropout, holds=is_dropout_of),
    Case(
        "dropout_in_place",
        lambda make: Call(make(*ODD)),
        lambda x, **options: hpc_ops.dropout(2 * x, 0.3, inplace=True, **options),
        holds=lambda result, x: is_dropout_of(result / 2, x, 0.3),
    ),
    Case(
        "dropout_channels_last",
        lambda make: Call(channels_last(make, 3, 40, 6, 7), 0.9),
        hpc_ops.dropout,
        holds=is_dropout_of,
    ),
]
