import torch

import hpc_ops
from tests.contract import Call, Case


def stable_topk(input, k, dim=-1, largest=True):
    """torch.topk with its one freedom removed: the lower index wins a tie."""
    indices = input.argsort(dim=dim, descending=largest, stable=True).narrow(dim, 0, k).contiguous()
    return input.gather(dim, indices).contiguous(), indices


def case(name, shape, k, *args, **options):
    return Case(
        name, lambda make: Call(make(*shape), k, *args), hpc_ops.topk, stable_topk, **options
    )


CASES = [
    case("topk_short", (37, 128), 8),
    case("topk_smallest_of_odd_width", (3, 5, 77), 40, -1, False),
    case("topk_middle_dim", (3, 300, 7), 5, 1),
    case("topk_long", (3, 20001), 50),
    case("topk_long_first_dim", (5000, 3), 9, 0, False),
    Case(
        "topk_ties",
        lambda make: Call(make.integers(-2, 3, 9, 1500, dtype=make.dtype), 700),
        hpc_ops.topk,
        stable_topk,
    ),
    case(
        "topk_beyond_1024",
        (2, 1500),
        1025,
        # Stock torch serves it, and may break the ties of 16-bit values its own way.
        dtypes=(torch.float32,),
        may_leave_kernels=lambda dtype, portable: True,
    ),
    case("topk_vocabulary", (64, 128256), 50, large=True),
    case("topk_many_slices", (65537, 40), 3, large=True),
]
