"""Rotary embedding as models write it."""

import torch


def rope(q, k, cos, sin, *, interleaved=False):
    cos, sin, rotated = cos.unsqueeze(-3), sin.unsqueeze(-3), cos.shape[-1]

    def turn(heads):
        x, rest = heads[..., :rotated], heads[..., rotated:]
        if interleaved:
            other = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
        else:
            other = torch.cat([-x[..., rotated // 2 :], x[..., : rotated // 2]], -1)
        return torch.cat([(x * cos + other * sin).to(heads.dtype), rest], -1)

    return turn(q), turn(k)
