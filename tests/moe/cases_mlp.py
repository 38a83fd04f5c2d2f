from functools import partial

import torch

import hpc_ops
from tests.contract import FLOATS, Call, Case
from tests.gemm.cases import BF16, FP16
from tests.gemm.cases_gated import VALUES_ONLY
from tests.moe.formula import mlp


def case(name, inputs, dtypes=BF16, **options):
    return Case(f"moe_mlp_{name}", inputs, hpc_ops.moe_mlp, mlp, dtypes=dtypes, **options)


def layer(tokens, k, experts, hidden, inner, make, ids=None, narrow=False, frozen=()):
    """Ids are drawn from the range `ids`, so some repeat within a token."""
    tensors = (
        make(*tokens, hidden),
        make(experts, 2 * inner, hidden) / hidden**0.5,
        make(experts, hidden, inner) / inner**0.5,
        make(*tokens, k, dtype=torch.float32 if narrow else None) / k,
        make.integers(
            *ids or (0, experts), *tokens, k, dtype=torch.int32 if narrow else torch.int64
        ),
    )
    return Call(*(t.detach() if i in frozen else t for i, t in enumerate(tensors)))


CASES = [
    case("plain", partial(layer, (2, 47), 3, 4, 136, 72, ids=(-1, 6)), FLOATS),
    # Cases with `skip` differ from others only in which values they compute.
    case("int32_ids", partial(layer, (150,), 2, 2, 72, 200, narrow=True), FP16, skip=VALUES_ONLY),
    case("one_token", partial(layer, (), 9, 40, 64, 24), skip=VALUES_ONLY),
    case("crowded_experts", partial(layer, (19,), 2, 12, 1160, 40, ids=(9, 13)), FP16),
    case("odd_widths", partial(layer, (21,), 2, 3, 37, 19), FLOATS, skip=VALUES_ONLY),
    case("frozen_experts", partial(layer, (21,), 2, 3, 40, 16, frozen=(1, 2)), skip=VALUES_ONLY),
    case("frozen_input", partial(layer, (21,), 2, 3, 40, 16, frozen=(0, 3)), skip=VALUES_ONLY),
    case("several_waves", partial(layer, (3001,), 6, 10, 328, 264, ids=(0, 11)), large=True),
]
