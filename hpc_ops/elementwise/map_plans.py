"""The launches of the elementwise kernels, csrc/device/map.cuh and csrc/elementwise/steps."""

import math
from collections.abc import Iterator, Sequence
from ctypes import c_int, c_int64
from typing import NamedTuple

from hpc_ops.elementwise.orders import broadcast_strides
from hpc_ops.elementwise.walks import (
    MAX_DIMS,
    Access,
    Dim,
    HostStruct,
    Placement,
    Walk,
    access_to,
    dims_along,
    even_spacing,
    merged,
    walk,
)
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import DTYPE_CODES, PACK_BYTES
from hpc_ops.runtime.plans import Plan

# In the order of `MapAlgorithm` in csrc/core/walk.h.
ALGORITHMS = ("naive", "grid_stride", "strided", "vectorized")
MAX_INPUTS = 3

_RESIDENT_THREADS = 2048
_WARP_THREADS = 32
# What a thread can hold. Turning a tile takes them all.
_MOST_PACKS = 4


class MapPlan(HostStruct):
    _fields_ = (
        ("count", c_int64),
        ("algorithm", c_int),
        ("threads", c_int),
        ("packs", c_int),
        ("resident_blocks", c_int),
        ("dtypes", c_int * (1 + MAX_INPUTS)),
        ("walks", Walk * (1 + MAX_INPUTS)),
    )


class MapLaunch(NamedTuple):
    name: str
    plan: MapPlan
    # By position, the output's being 0: the layout of a copy to use in a tensor's place.
    stand_ins: dict[int, Placement]

    def __str__(self) -> str:
        return self.name


def step_plan(card: Card, algorithm: str, tensors: Sequence[Placement], reason: str) -> Plan:
    """A teaching step, for tensors that are dense, aligned and laid out alike."""
    # Hopper starts a block every 1.2 ns at best, so each must move 8 KB to keep memory busy.
    threads = 256 if len(tensors) > 1 else 512
    plan = _map_plan(card, algorithm, threads, 1, tensors, [])
    return Plan(algorithm, reason, MapLaunch(str(threads), plan, {}))


def strided_plans(
    card: Card, order: Sequence[int], tensors: Sequence[Placement], reason: str
) -> Iterator[Plan]:
    """The strided kernel's configurations for an output and its inputs, best first."""
    shape, pack_size = tensors[0][0], PACK_BYTES // tensors[0][2].itemsize
    walks = [_walk_over(dims_along(order, shape, t), t, pack_size) for t in tensors]
    waves = math.prod(shape) / (pack_size * card.multiprocessors * _RESIDENT_THREADS)
    if waves < 4 or any(each.access == Access.SCATTERED for each in walks):
        best = 128, 2
    else:
        best = 64 if len(tensors) > 1 else 128, 4
    for threads, packs in dict.fromkeys([best, (64, 4), (128, 4), (128, 2)]):
        yield _strided(card, threads, packs, tensors, walks, reason)


def turning_plans(card: Card, order: Sequence[int], tensors: Sequence[Placement]) -> Iterator[Plan]:
    """Plans that visit the output in tiles, if an input runs across it and whole tiles fit."""
    shape, pack_size = tensors[0][0], PACK_BYTES // tensors[0][2].itemsize
    strides = [broadcast_strides(t[0], t[1], len(shape)) for t in tensors]
    sizes, strides = _merged_together(order, shape, strides)
    crossing = [each.index(1) for each in strides if each[0] > 1 and 1 in each]
    if not crossing:
        return
    across, area = crossing[0], _WARP_THREADS * _MOST_PACKS * pack_size
    reason = "an input runs across the output, so each warp turns a tile of it"
    for lines in (64, 32, 16, 8):
        if sizes[0] % (area // lines) or sizes[across] % lines:
            continue
        attempts = (
            _tiled_walk(list(map(Dim, sizes, steps)), across, lines, tensor, pack_size)
            for tensor, steps in zip(tensors, strides, strict=True)
        )
        walks = [each for each in attempts if each is not None]
        if len(walks) == len(tensors):
            yield _strided(card, 64, _MOST_PACKS, tensors, walks, reason, f",turning {lines}")


def _tiled_walk(
    dims: list[Dim], across: int, lines: int, tensor: Placement, pack_size: int
) -> Walk | None:
    """Visits the tensor in tiles that have `lines` along the dimension `across`, if it can."""
    width = _WARP_THREADS * _MOST_PACKS * pack_size // lines
    (columns, along), (rows, down) = dims[0], dims[across]
    is_turned = along > 1 and down == 1
    tile = [Dim(width, along), Dim(lines, down)][:: -1 if is_turned else 1]
    dims[0], dims[across] = Dim(columns // width, width * along), Dim(rows // lines, lines * down)
    dims = merged([*tile, *dims])
    if len(dims) > MAX_DIMS:
        return None
    result = _walk_over(dims, tensor, pack_size)
    if is_turned:
        if result.access != Access.PACKED:
            return None
        result.access, result.turned_shift = Access.TURNED, lines.bit_length() - 1
    return result


def _merged_together(
    order: Sequence[int], shape: Sequence[int], strides: Sequence[tuple[int, ...]]
) -> tuple[list[int], list[tuple[int, ...]]]:
    """Sizes and each tensor's strides, innermost first, merging what every tensor allows."""
    sizes: list[int] = []
    dims: list[list[int]] = []
    for dim in reversed(order):
        steps = [each[dim] for each in strides]
        if dims and steps == [sizes[-1] * step for step in dims[-1]]:
            sizes[-1] *= shape[dim]
        elif shape[dim] != 1:
            sizes.append(shape[dim])
            dims.append(steps)
    return sizes, list(zip(*dims, strict=True))


def _walk_over(dims: Sequence[Dim], tensor: Placement, pack_size: int) -> Walk:
    _, _, dtype, aligned = tensor
    result = walk(dims, dtype.itemsize, access_to(dims, dtype.itemsize, aligned, pack_size))
    distance = _WARP_THREADS * pack_size
    result.spacing = even_spacing(dims, dtype.itemsize, distance, _MOST_PACKS * distance)
    return result


def _strided(
    card: Card,
    threads: int,
    packs: int,
    tensors: Sequence[Placement],
    walks: Sequence[Walk],
    reason: str,
    suffix: str = "",
) -> Plan:
    plan = _map_plan(card, "strided", threads, packs, tensors, walks)
    itemsizes = [tensor[2].itemsize for tensor in tensors]
    shared_bytes = threads * packs * PACK_BYTES * max(itemsizes) // itemsizes[0]
    launch = MapLaunch(f"{threads}x{packs}{suffix}", plan, {})
    return Plan("strided", reason, launch, shared_bytes=shared_bytes)


def _map_plan(
    card: Card,
    algorithm: str,
    threads: int,
    packs: int,
    tensors: Sequence[Placement],
    walks: Sequence[Walk],
) -> MapPlan:
    resident = card.multiprocessors * _RESIDENT_THREADS // threads
    # Raw random bits are integers, and their kernel reads no code.
    dtypes = tuple(DTYPE_CODES.get(tensor[2], -1) for tensor in tensors)
    count, code = math.prod(tensors[0][0]), ALGORITHMS.index(algorithm)
    return MapPlan(count, code, threads, packs, resident, dtypes, tuple(walks))
