import torch

import hpc_ops
from tests.contract import Call, Case
from tests.rotary import formula


def case(name, sizes, table, *, learned=False, table_dtype=None, fused=False, **options):
    """`sizes` are the batch, the heads of q and of k, the length and the head size."""
    batch, heads, kv_heads, length, depth = sizes
    large = options.pop("large", False)

    def inputs(make):
        if fused:
            qkv = make(batch, length, heads + 2 * kv_heads, depth).transpose(1, 2)
            q, k, _ = qkv.split([heads, kv_heads, kv_heads], 1)
        else:
            q, k = (make(batch, count, length, depth) for count in (heads, kv_heads))
        # Unlike real tables these differ between partners, so a mix-up shows.
        tables = (make(*table, dtype=table_dtype) for _ in range(2))
        return Call(q, k, *(t if learned else t.detach() for t in tables), **options)

    return Case(name, inputs, hpc_ops.rope, formula.rope, same_strides=False, large=large)


CASES = [
    case("rope_learned_tables", (2, 5, 3, 19, 64), (19, 64), learned=True),
    case("rope_fused_qkv", (3, 7, 1, 33, 128), (1, 33, 128), fused=True),
    case("rope_interleaved", (2, 4, 2, 9, 32), (2, 9, 24), learned=True, interleaved=True),
    case("rope_partial_per_sample", (3, 3, 3, 21, 80), (3, 21, 20)),
    case("rope_partial_interleaved", (2, 2, 5, 7, 80), (7, 10), interleaved=True),
    case("rope_fp32_tables", (4, 9, 2, 1, 96), (4, 1, 48), table_dtype=torch.float32, learned=True),
    case("rope_odd_sizes", (2, 3, 1, 5, 13), (5, 6)),
    case("rope_wide_heads", (1, 2, 1, 3, 4400), (3, 4384)),
    case("rope_many_positions", (1, 2, 1, 70001, 16), (70001, 16), large=True),
]
