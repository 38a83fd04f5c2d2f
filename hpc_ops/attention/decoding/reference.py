"""Decoding in stock torch. No shape depends on a value, so it compiles as one graph."""

import math

import torch
from torch import Tensor

from hpc_ops.attention.decoding.step import Step
from hpc_ops.attention.inputs import UNBOUNDED
from hpc_ops.attention.reference import attend_padded


def decode(step: Step) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp. New keys are also written to the cache."""
    cached = step.lengths.long().clamp(0, step.capacity)[:, None]
    lengths, queries = cached + step.appended, step.q.shape[2]
    position = torch.arange(step.capacity + step.appended, device=cached.device)
    unseen = position >= lengths
    if step.left != UNBOUNDED:
        unseen = unseen | (position < lengths - queries - step.left)
    sides = []
    for cache, new, lost in ((step.k_cache, step.k, math.nan), (step.v_cache, step.v, 0.0)):
        rows = _read(step, cache, lost)
        if new is not None:
            index = (cached + position[: step.appended])[:, None, :, None].expand(new.shape)
            rows = torch.cat([rows, new], 2).scatter(2, index, new)
        sides.append(rows.masked_fill(unseen[:, None, :, None], 0))
    out, lse, _ = attend_padded(step.as_inputs(*sides), queries, lengths[..., None, None])
    append(step)
    return out, lse


def _read(step: Step, cache: Tensor, lost: float) -> Tensor:
    """[B, H, capacity, D], with `lost` on the pages that do not exist."""
    if step.page_table is None:
        return cache
    exists = (step.page_table >= 0) & (step.page_table < len(cache))
    if len(cache) == 0:
        cache = cache.new_empty(1, *cache.shape[1:])
    pages = cache[step.page_table * exists].masked_fill(~exists[..., None, None, None], lost)
    return pages.transpose(1, 2).flatten(2, 3)


def append(step: Step) -> None:
    pages, _, page_size, _ = step.k_cache.shape
    if step.k is None or step.v is None or 0 in (len(step.q), step.appended, step.capacity, pages):
        return
    device = step.lengths.device
    cached = step.lengths.long().clamp(0, step.capacity)[:, None]
    wanted = cached + torch.arange(step.appended, device=device)
    position = wanted.clamp(max=step.capacity - 1)
    if step.page_table is None:
        page = torch.arange(pages, device=device)[:, None].expand_as(position)
    else:
        page = step.page_table.gather(1, position // page_size).long()
    fits = ((wanted == position) & (page >= 0) & (page < pages)).flatten()
    # A key without a slot repeats the write of one that has a slot, or else changes nothing.
    source = torch.where(fits, torch.arange(len(fits), device=device), fits.int().argmax())
    page, row = page.flatten()[source].clamp(0, pages - 1), position.flatten()[source] % page_size
    for cache, new in ((step.k_cache, step.k), (step.v_cache, step.v)):
        rows = new.transpose(1, 2).flatten(0, 1)[source]
        cache[page, :, row] = torch.where(fits.any(), rows, cache[page, :, row])
