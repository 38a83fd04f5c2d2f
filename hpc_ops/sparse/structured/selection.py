"""What pruning keeps, in stock torch. The kernels choose the same, ties included."""

from itertools import combinations, product

import torch
from torch import Tensor

from hpc_ops.sparse.structured.layout import GROUPS, grouped, padded

NO_FAULT = torch.iinfo(torch.int64).max
# Stands for NaN and whatever is greater, so that sums stay finite.
_GREATEST_MAGNITUDE = 1e37


def _ways(side: int) -> list[list[tuple[int, ...]]]:
    """Each row's columns, for every way to keep half of each row and column of a square."""
    choices = sorted(combinations(range(side), side // 2), key=lambda kept: kept[::-1])
    balanced = sorted(list(range(side)) * (side // 2))
    return [list(way) for way in product(choices, repeat=side) if sorted(sum(way, ())) == balanced]


_WAYS = {side: _ways(side) for side in GROUPS.values()}


def _magnitudes(dense: Tensor) -> Tensor:
    return dense.detach().to(torch.promote_types(dense.dtype, torch.float32)).abs()


def largest_places(groups: Tensor) -> Tensor:
    order = _magnitudes(groups).sort(dim=-1, descending=True, stable=True).indices
    return order[..., : groups.shape[-1] // 2].sort(-1).values


def _tile_places(dense: Tensor, side: int) -> Tensor:
    sizes = _magnitudes(dense).nan_to_num(_GREATEST_MAGNITUDE).clamp_max(_GREATEST_MAGNITUDE)
    tiles = grouped(sizes, side).unflatten(-3, (dense.shape[-2] // side, side)).transpose(-3, -2)
    greatest = torch.full_like(tiles[..., 0, 0], -1)
    best = torch.zeros_like(greatest, dtype=torch.int64)
    worth = {
        (row, kept): tiles[..., row, list(kept)].sum(-1)
        for row in range(side)
        for kept in combinations(range(side), side // 2)
    }
    for index, way in enumerate(_WAYS[side]):
        rows = [worth[pair] for pair in enumerate(way)]
        total = rows[0] + rows[1] if side == 2 else (rows[0] + rows[1]) + (rows[2] + rows[3])
        best, greatest = torch.where(total > greatest, index, best), torch.maximum(total, greatest)
    places = torch.tensor(_WAYS[side], device=dense.device)[best]
    return places.transpose(-3, -2).flatten(-4, -3)


def prune(dense: Tensor, pattern: str, in_tiles: bool) -> Tensor:
    side = GROUPS[pattern]
    whole = padded(dense, side if in_tiles else 1, side)
    groups = grouped(whole, side)
    places = _tile_places(whole, side) if in_tiles else largest_places(groups)
    keeps = torch.zeros_like(groups, dtype=torch.bool).scatter(-1, places, True).flatten(-2)
    return torch.where(keeps[..., : dense.shape[-2], : dense.shape[-1]], dense, 0).contiguous()


def first_fault(dense: Tensor, pattern: str) -> Tensor:
    """The flat index at which the first group with too many nonzeros starts."""
    side = GROUPS[pattern]
    too_full = (grouped(padded(dense, 1, side), side) != 0).sum(-1) > side // 2
    starts = torch.arange(dense.numel(), device=dense.device).view(dense.shape)[..., ::side]
    faults = torch.where(too_full, starts, NO_FAULT).flatten()
    return torch.cat([faults, faults.new_full((1,), NO_FAULT)]).min()
