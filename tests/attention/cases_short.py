"""Sequences that fit one block: windows, and the heads of vision transformers."""

from tests.attention.cases import bias, flash, heads, random_mask, sdpa
from tests.contract import HALVES

CASES = [
    sdpa("short_window", heads(5, 3, 3, 49, 49, 32), HALVES),
    sdpa("short_window_bias", heads(5, 3, 3, 49, 49, 32, attn_mask=bias(3, 49, 49)), HALVES),
    sdpa("short_window_mask", heads(3, 2, 2, 20, 61, 128, attn_mask=random_mask(3, 1, 20, 61))),
    flash(
        "short_window_capped",
        heads(2, 3, 3, 61, 20, 40, 24, causal=True, softcap=1.5, sinks=bias(3), return_lse=True),
    ),
    flash(
        "short_whole_banded",
        heads(2, 3, 3, 150, 133, 48, 40, window=(70, 3), sinks=bias(3), return_lse=True),
    ),
    # Several windows or heads for each block.
    sdpa("short_window_waves", heads(700, 4, 4, 49, 49, 64), large=True),
    sdpa(
        "short_window_bias_waves",
        heads(700, 4, 4, 49, 49, 32, attn_mask=bias(4, 49, 49)),
        large=True,
    ),
    *(
        sdpa(f"short_whole_{side}", heads(60, 9, 9, side, side, 64), HALVES, large=True)
        for side in (77, 101, 145, 197, 250)
    ),
]
