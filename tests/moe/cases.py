import torch

import hpc_ops
from tests.contract import Call, Case
from tests.moe.formula import route


def case(name, shape, k, large=False, **options):
    def inputs(make):
        return Call(make(*shape), k, **options)

    return Case(name, inputs, hpc_ops.moe_route, route, large=large)


CASES = [
    case("moe_route_softmax", (37, 128), 8),
    case("moe_route_softmax_over_all", (3, 5, 60), 4, renormalize=False),
    case("moe_route_sigmoid", (19, 384), 8, score="sigmoid"),
    case("moe_route_plain_sigmoid", (1000,), 40, score="sigmoid", renormalize=False),
    Case(
        "moe_route_ties",
        lambda make: Call(make.integers(-2, 3, 9, 160, dtype=make.dtype), 50),
        hpc_ops.moe_route,
        route,
        dtypes=(torch.bfloat16,),
    ),
    case("moe_route_many_tokens", (8 * 65537, 8), 2, large=True),
]
