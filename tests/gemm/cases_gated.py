from functools import partial

import torch.nn.functional as F

import hpc_ops
from tests.contract import FLOATS, Call, Case
from tests.gemm.cases import ACTIVATIONS, BF16, FP16


def formula(x, gate_weight, up_weight=None, activation="silu"):
    if up_weight is None:
        gate_weight, up_weight = gate_weight.chunk(2)
    return ACTIVATIONS[activation](F.linear(x, gate_weight)) * F.linear(x, up_weight)


def case(name, inputs, dtypes=BF16, **options):
    name = f"gated_linear_{name}"
    return Case(name, inputs, hpc_ops.gated_linear, formula, dtypes=dtypes, **options)


def layer(rows, n, k, make, joined=False, frozen=(), **options):
    weights = [make(2 * n, k)] if joined else [make(n, k), make(n, k)]
    tensors = [make(*rows, k), *(weight / k**0.5 for weight in weights)]
    return Call(*(t.detach() if i in frozen else t for i, t in enumerate(tensors)), **options)


VALUES_ONLY = ("layouts", "memory", "opcheck", "autocast", "graph", "stream", "determinism")

CASES = [
    case("silu", partial(layer, (3, 47), 200, 136), FLOATS),
    case("joined", partial(layer, (70,), 72, 40, joined=True), FP16, backend="aot_eager"),
    # The rest differ from those only in which values they compute.
    case("vector", partial(layer, (), 264, 520), skip=VALUES_ONLY),
    case("few_rows", partial(layer, (7,), 40, 2312, joined=True), FP16, skip=VALUES_ONLY),
    case("odd_width", partial(layer, (9,), 50, 72), skip=VALUES_ONLY),
    case("odd_depth", partial(layer, (131,), 40, 77, joined=True), skip=VALUES_ONLY),
    case("frozen_weights", partial(layer, (9,), 24, 40, frozen=(1, 2)), skip=VALUES_ONLY),
    case("only_up_trains", partial(layer, (9,), 24, 40, frozen=(0, 1)), skip=VALUES_ONLY),
    *(
        case(name, partial(layer, (37,), 72, 40, activation=name), skip=VALUES_ONLY)
        for name in ACTIVATIONS
        if name != "silu"
    ),
    case("several_waves", partial(layer, (2100,), 2504, 328), large=True),
]
