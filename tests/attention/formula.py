"""Attention as a user would write it in stock torch, in the dtype of the inputs."""

import math

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

# cuDNN compiles a kernel for each new shape, which takes longer than a test should.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def sdpa(query, key, value, attn_mask=None, **options):
    if attn_mask is not None and attn_mask.is_floating_point():
        # torch's fused kernels want the queries' dtype, or misread the mask.
        wide = torch.promote_types(query.dtype, attn_mask.dtype)
        if wide != query.dtype:
            heads = (tensor.to(wide) for tensor in (query, key, value))
            return sdpa(*heads, attn_mask, **options).to(query.dtype)
    with sdpa_kernel(BACKENDS):
        return F.scaled_dot_product_attention(query, key, value, attn_mask, **options)


def band(queries, keys, causal, window, device):
    left, right = window or (None, None)
    visible = torch.ones(queries, keys, dtype=torch.bool, device=device)
    if causal or right is not None:
        visible = visible.tril(keys - queries + (0 if causal else right))
    return visible if left is None else visible.triu(keys - queries - left)


def flash(
    q, k, v, *, causal=False, window=None, scale=None, softcap=None, sinks=None, return_lse=False
):
    k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    visible = band(q.shape[2], k.shape[2], causal, window, q.device)
    scores = scores.masked_fill(~visible, -math.inf)
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    # A row that sees nothing puts its weight on the extra column, which has no value.
    blind = ~visible.any(1, keepdim=True)
    extra = torch.where(blind, 0.0, -math.inf) if sinks is None else sinks[:, None, None]
    logits = torch.cat([scores, extra.to(scores.dtype).expand(*scores.shape[:3], 1)], -1)
    out = logits.softmax(-1)[..., :-1].to(v.dtype) @ v
    if not return_lse:
        return out
    lse = logits.logsumexp(-1)
    return out, lse if sinks is not None else lse.masked_fill(blind[:, 0], -math.inf)


def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **options):
    """The tokens before and after the sequences are two more, with no keys."""
    rows, keys = cu_seqlens_q.tolist(), cu_seqlens_k.tolist()
    rows, keys = [0, *rows, len(q)], [keys[0], *keys, keys[-1]]
    parts = []
    for i in range(len(rows) - 1):
        spans = ((q, rows), (k, keys), (v, keys))
        heads = (t[ends[i] : ends[i + 1]].transpose(0, 1)[None] for t, ends in spans)
        parts.append(flash(*heads, **options | {"return_lse": True}))
    out, lse = (torch.cat(pieces, 2)[0] for pieces in zip(*parts, strict=True))
    return (out.transpose(0, 1), lse) if options.get("return_lse") else out.transpose(0, 1)
