"""What the kernels for every card do in their own way."""

import torch

from tests.attention.cases import bias, flash, heads, random_mask, sdpa

CASES = [
    # Rows of 32 and 96 columns have another swizzle than the others.
    flash("mma_narrow", heads(1, 4, 2, 200, 330, 32, window=(150, 20)), (torch.float16,)),
    sdpa("mma_wide_values", heads(1, 2, 2, 150, 140, 24, 88, attn_mask=random_mask(150, 140))),
    # A key's queries are shared out among blocks, by head and by row.
    sdpa(
        "mma_parts",
        heads(1, 4, 1, 600, 70, 160, attn_mask=bias(600, 70), enable_gqa=True),
        large=True,
    ),
]
