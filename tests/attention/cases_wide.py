"""fp32 at each compiled depth, and over lengths at which a drifting sum would show."""

from functools import partial

import torch

from tests.attention import cases
from tests.attention.cases import bias, documents, heads, packed
from tests.contract import Call

sdpa, flash, varlen = (
    partial(kind, dtypes=(torch.float32,)) for kind in (cases.sdpa, cases.flash, cases.varlen)
)


def _positive(make):
    return Call(
        *(make.tensor(make(1, 2, length, 64).detach().abs()) for length in (70, 5000, 5000))
    )


CASES = [
    flash("fp32_blind_rows", heads(1, 2, 2, 150, 70, 256, causal=True, return_lse=True)),
    flash("fp32_halves", heads(1, 4, 2, 70, 100, 176, 40, softcap=2.0, sinks=bias(4))),
    sdpa("fp32_row_bias", heads(2, 2, 2, 70, 40, 160, 72, attn_mask=bias(2, 2, 1, 40))),
    varlen(
        "fp32_uneven",
        packed((5, 150, 30), (140, 20, 0), 4, 2, 128, window=(30, None), return_lse=True),
    ),
    *(
        flash(f"fp32_waves_{depth}", heads(3, 24, 6, 700, 700, depth, causal=True), large=True)
        for depth in (32, 64, 128)
    ),
    # These store their scores, in both passes.
    flash(
        "fp32_few_queries",
        heads(1, 4, 1, 40, 2001, 72, 40, causal=True, softcap=2.0, sinks=bias(4), return_lse=True),
        large=True,
    ),
    sdpa(
        "fp32_few_keys",
        heads(40, 32, 8, 5, 3, 128, attn_mask=bias(1, 32, 5, 3), enable_gqa=True),
        large=True,
    ),
    sdpa("fp32_positive", _positive, large=True),
    sdpa(
        "fp32_documents", heads(1, 2, 2, 2300, 2300, 64, attn_mask=documents(2300, 300)), large=True
    ),
]
