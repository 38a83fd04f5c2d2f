"""Attention in stock torch, with the whole matrix of scores in memory."""

import math

import torch
from torch import Tensor

from hpc_ops.attention.inputs import UNBOUNDED, Inputs
from hpc_ops.elementwise.philox import random_blocks
from hpc_ops.runtime.layout import ceil_div

# Dropout compares 15 random bits with a threshold.
DROPOUT_LEVELS = 2**15
_PHILOX_ROUNDS = 7

Outputs = tuple[Tensor, Tensor, Tensor | None]


def attend(inputs: Inputs) -> Outputs:
    """The output, the log-sum-exp and, under a bias, the peak that the latter is relative to."""
    if inputs.cu_seqlens_q is not None:
        return _attend_packed(inputs)
    return attend_padded(inputs, inputs.q.shape[2], inputs.k.shape[2])


def attend_padded(inputs: Inputs, queries: Tensor | int, keys: Tensor | int) -> Outputs:
    """The lengths are numbers, or tensors of shape [B, 1, 1, 1]."""
    wide = torch.promote_types(inputs.q.dtype, torch.float32)
    q, k, v = (tensor.to(wide) for tensor in inputs[:3])
    if q.shape[1] != k.shape[1]:
        k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        weights, lse, peak = _softmax(_scores(inputs, q @ k.mT, queries, keys), inputs.sinks)
        if inputs.dropout_p:
            weights = weights * _kept(inputs, weights) * dropout_rescale(inputs.dropout_p)
        out = (weights @ v).to(inputs.q.dtype)
    return (out, lse, peak) if inputs.has_bias else (out, lse + peak, None)


def _scores(inputs: Inputs, scores: Tensor, queries: Tensor | int, keys: Tensor | int) -> Tensor:
    scores = scores * inputs.score_scale
    if inputs.softcap is not None:
        scores = inputs.softcap * torch.tanh(scores / inputs.softcap)
    row, column = (torch.arange(size, device=scores.device) for size in scores.shape[2:])
    distance = column - row[:, None] - (keys - queries if inputs.bottom_right else 0)
    visible = column < keys
    if inputs.left != UNBOUNDED:
        visible = visible & (distance >= -inputs.left)
    if inputs.right != UNBOUNDED:
        visible = visible & (distance <= inputs.right)
    if inputs.mask is not None and inputs.has_bias:
        scores = scores + inputs.mask
    elif inputs.mask is not None:
        visible = visible & inputs.mask
    return scores.masked_fill(~visible, -math.inf)


def _softmax(scores: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """A row that sees nothing gets zeros, and so do its gradients."""
    extra = scores.new_full((1,), -math.inf) if sinks is None else sinks.to(scores.dtype)
    logits = torch.cat([scores, extra[:, None, None].expand(*scores.shape[:3], 1)], -1)
    peak = logits.detach().amax(-1, keepdim=True)
    empty = peak == -math.inf
    peak = peak.masked_fill(empty, 0)
    terms = (logits - peak).exp()
    total = terms.sum(-1, keepdim=True).masked_fill(empty, 1)
    lse = total.log().masked_fill(empty, -math.inf)
    return terms[..., :-1] / total, lse.squeeze(-1), peak.squeeze(-1)


def dropout_rescale(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0


def _kept(inputs: Inputs, weights: Tensor) -> Tensor:
    """As `Dropout` in csrc/attention/dropout.cuh draws it."""
    batch, heads, queries, keys = weights.shape
    rows, columns = ceil_div(queries, 16), ceil_div(keys, 16)
    count = batch * heads * rows * columns * 32
    key = inputs.key, inputs.seed, inputs.offset
    words = random_blocks(key, count, weights.device, _PHILOX_ROUNDS)
    halves = torch.stack([words, words >> 16], -1) % DROPOUT_LEVELS
    # The last five are: row % 8, column % 8 / 2, column / 8, row / 8, column % 2.
    halves = halves.view(batch * heads, rows, columns, 8, 4, 2, 2, 2)
    levels = halves.permute(0, 1, 6, 3, 2, 5, 4, 7).reshape(batch, heads, rows * 16, columns * 16)
    levels, threshold = levels[..., :queries, :keys], round(inputs.dropout_p * DROPOUT_LEVELS)
    if threshold > DROPOUT_LEVELS // 2:
        return levels < DROPOUT_LEVELS - threshold
    return levels >= threshold


def _attend_packed(inputs: Inputs) -> Outputs:
    """Pads the sequences into a batch. Padding is one more token, of zeros."""
    assert inputs.cu_seqlens_q is not None and inputs.cu_seqlens_k is not None
    tokens = inputs.q.shape[2]
    q_index, queries = _padded_index("q", inputs.cu_seqlens_q, inputs.max_seqlen_q, tokens)
    k_index, keys = _padded_index("k", inputs.cu_seqlens_k, inputs.max_seqlen_k, inputs.k.shape[2])
    q, k, v = (
        torch.nn.functional.pad(tensor[0], (0, 0, 0, 1))[:, index].transpose(0, 1)
        for tensor, index in zip(inputs[:3], (q_index, k_index, k_index), strict=True)
    )
    out, lse, _ = attend_padded(inputs._replace(q=q, k=k, v=v), queries, keys)

    def packed(padded: Tensor, unused: float) -> Tensor:
        rows = padded.transpose(0, 1).flatten(1, 2)
        empty = rows.new_full((rows.shape[0], tokens + 1, *rows.shape[2:]), unused)
        return empty.index_copy(1, q_index.flatten(), rows)[None, :, :tokens]

    lse = packed(lse, -math.inf)
    if inputs.sinks is not None:
        lse = torch.where(lse == -math.inf, inputs.sinks[:, None].to(lse.dtype), lse)
    return packed(out, 0), lse, None


def _padded_index(name: str, offsets: Tensor, longest: int, tokens: int) -> tuple[Tensor, Tensor]:
    offsets = offsets.long().clamp(0, tokens)
    lengths = offsets.diff()
    torch._assert_async(
        ((lengths >= 0) & (lengths <= longest)).all(),
        f"hpc_ops.flash_attention_varlen: expected `cu_seqlens_{name}` to rise by 0 to "
        f"`max_seqlen_{name}` at each step, got another step",
    )
    position = torch.arange(longest, device=offsets.device)
    index = torch.where(position < lengths[:, None], offsets[:-1, None] + position, tokens)
    return index, lengths.view(-1, 1, 1, 1)
