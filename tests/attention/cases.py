"""No length is a multiple of a tile's side, so every case has tails."""

import math
from functools import partial
from itertools import accumulate

import torch

import hpc_ops
from tests.attention import formula
from tests.contract import FLOATS, HALVES, Call, Case

BF16, FP16 = (torch.bfloat16,), (torch.float16,)


def _case(ours, stock, name, inputs, dtypes=BF16, **options):
    # torch's strides depend on the backend that it picks. Ours have a test of their own.
    return Case(name, inputs, ours, stock, dtypes=dtypes, same_strides=False, **options)


sdpa = partial(_case, hpc_ops.scaled_dot_product_attention, formula.sdpa)
flash = partial(_case, hpc_ops.flash_attention, formula.flash)
# Expanded along tokens, all keys are equal, and the gradient of q is nothing but rounding noise.
# test_edge_cases.py has the other layouts.
varlen = partial(_case, hpc_ops.flash_attention_varlen, formula.varlen, skip=["layouts"])


def heads(batch, count, kv_count, queries, keys, depth, value_depth=None, **options):
    """An option may be a function of `make`."""

    def inputs(make):
        q = make(batch, queries, count, depth).transpose(1, 2)
        k, v = (make(batch, kv_count, keys, size) for size in (depth, value_depth or depth))
        return Call(q, k, v, **_made(make, options))

    return inputs


def _made(make, options):
    return {name: value(make) if callable(value) else value for name, value in options.items()}


def packed(query_lengths, key_lengths, count, kv_count, depth, unused=0, **options):
    def inputs(make):
        q = make(sum(query_lengths) + unused, count, depth)
        k, v = (make(sum(key_lengths) + unused, kv_count, depth) for _ in range(2))
        lengths = query_lengths, key_lengths
        offsets = (make.tensor([0, *accumulate(each)], torch.int32) for each in lengths)
        return Call(q, k, v, *offsets, *map(max, lengths), **_made(make, options))

    return inputs


def random_mask(*shape):
    return lambda make: make.integers(0, 4, *shape) > 0


def documents(length, size):
    """Block-diagonal, so that whole tiles are hidden."""

    def mask(make):
        document = torch.arange(length, device=make.device) // size
        return document[:, None] == document

    return mask


def bias(*shape, dtype=None):
    return lambda make: make(*shape, dtype=dtype)


def _padding(make):
    return make.tensor([[[[0.0] * 60 + [-math.inf] * 90]], [[[0.0] * 150]]]).detach()


def _long_padding(make):
    hidden = torch.arange(400, device=make.device) >= make.integers(1, 400, 9, 1, 1, 1)
    return torch.zeros_like(hidden, dtype=make.dtype).masked_fill(hidden, -math.inf)


CASES = [
    sdpa("sdpa", heads(2, 3, 3, 70, 150, 64), FLOATS, backend="inductor"),
    sdpa(
        "sdpa_causal_grouped",
        heads(1, 4, 2, 150, 140, 128, is_causal=True, enable_gqa=True),
        FLOATS,
    ),
    sdpa("sdpa_odd_depths", heads(1, 2, 2, 33, 70, 20, 7, scale=-0.3), FLOATS),
    sdpa("sdpa_boolean", heads(2, 2, 2, 70, 133, 32, attn_mask=random_mask(2, 1, 70, 133)), FLOATS),
    sdpa(
        "sdpa_bias",
        heads(2, 2, 2, 70, 133, 128, attn_mask=bias(2, 70, 133)),
        FLOATS,
        backend="aot_eager",
    ),
    sdpa("sdpa_padding", heads(2, 2, 2, 70, 150, 80, attn_mask=_padding), FP16),
    sdpa("sdpa_row_bias", heads(2, 2, 2, 70, 40, 256, attn_mask=bias(2, 2, 1, 40))),
    # Expanded, these values would all be equal, and two gradients nothing but rounding noise.
    sdpa(
        "sdpa_matrices",
        lambda make: Call(make(17, 24), make(40, 24), make(40, 8)),
        skip=["layouts"],
    ),
    sdpa(
        "sdpa_broadcast",
        lambda make: Call(make(2, 3, 2, 17, 24), make(3, 1, 40, 24), make(3, 1, 40, 24)),
    ),
    flash("flash_corner", heads(2, 7, 1, 70, 150, 96, causal=True), FLOATS),
    flash("flash_blind_rows", heads(1, 2, 2, 150, 70, 256, causal=True, return_lse=True), HALVES),
    flash("flash_window", heads(1, 4, 2, 270, 270, 64, window=(40, 3), return_lse=True)),
    flash(
        "flash_cap_sinks",
        heads(1, 12, 4, 70, 150, 64, softcap=1.5, sinks=bias(12), return_lse=True),
        FLOATS,
    ),
    flash("flash_one_query", heads(2, 8, 2, 1, 300, 128, causal=True)),
    varlen(
        "varlen", packed((70, 0, 1, 140), (70, 0, 1, 140), 4, 2, 64, unused=9, causal=True), FLOATS
    ),
    varlen(
        "varlen_uneven",
        packed(
            (5, 150, 30),
            (140, 20, 0),
            12,
            12,
            128,
            window=(30, None),
            sinks=bias(12),
            return_lse=True,
        ),
    ),
    # Several tiles for each block, and several steps for each tile.
    *(
        flash(
            f"flash_waves_{depth}",
            heads(3, 24, 6, 700, 700, depth, causal=True),
            HALVES,
            large=True,
        )
        for depth in (64, 96, 128, 256)
    ),
    flash("flash_waves_capped", heads(2, 40, 40, 400, 530, 128, softcap=2.0), large=True),
    sdpa("sdpa_few_keys", heads(1, 2, 2, 3000, 77, 64), large=True),
    sdpa(
        "sdpa_documents", heads(1, 2, 2, 4400, 4400, 64, attn_mask=documents(4400, 300)), large=True
    ),
    # Masks of each width, over several tiles for each block, with no gradient of their own.
    *(
        sdpa(f"sdpa_waves_{name}", heads(9, 16, 16, 200, 400, depth, attn_mask=mask), large=True)
        for name, depth, mask in (
            ("bias", 64, lambda make: make(16, 200, 400).detach()),
            ("boolean", 128, random_mask(9, 1, 200, 400)),
            ("padding", 96, _long_padding),
        )
    ),
    varlen(
        "varlen_waves",
        packed((900, 3, 260) * 5, (900, 3, 260) * 5, 8, 2, 128, causal=True),
        large=True,
    ),
]
