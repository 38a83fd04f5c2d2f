"""The launches of the elementwise kernels, csrc/device/map.cuh and csrc/elementwise/steps."""

import math
from collections.abc import Iterator, Sequence
from ctypes import c_int, c_int64
from typing import NamedTuple

from hpc_ops.elementwise.walks import HostStruct, Placement, Walk, access_to, dims_along, walk
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import DTYPE_CODES, PACK_BYTES
from hpc_ops.runtime.plans import Plan

# In the order of `MapAlgorithm` in csrc/core/walk.h.
ALGORITHMS = ("naive", "vectorized", "grid_stride", "strided")
MAX_INPUTS = 3

_STEP_THREADS = 256
_RESIDENT_THREADS = 2048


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
    # By position, the output's being 0: the shape and strides of a copy to use in a tensor's place.
    stand_ins: dict[int, Placement]

    def __str__(self) -> str:
        return self.name


def strided_plans(
    card: Card, order: Sequence[int], tensors: Sequence[Placement], reason: str, suffix: str = ""
) -> Iterator[Plan]:
    """The strided kernel's configurations for an output and its inputs, best first."""
    count, pack_size = math.prod(tensors[0][0]), PACK_BYTES // tensors[0][2].itemsize
    widest = max(tensor[2].itemsize for tensor in tensors)
    best = (128, 2 if count >= pack_size * card.multiprocessors * _RESIDENT_THREADS else 1)
    rivals = [(threads, packs) for threads in (64, 128, 256) for packs in (1, 2, 4)]
    for threads, packs in dict.fromkeys([best, *rivals]):
        plan = _map_plan(card, "strided", threads, packs, order, tensors)
        launch = MapLaunch(f"{threads}x{packs}{suffix}", plan, {})
        yield Plan("strided", reason, launch, shared_bytes=threads * packs * pack_size * widest)


def step_plans(card: Card, order: Sequence[int], tensors: Sequence[Placement]) -> Iterator[Plan]:
    """The teaching steps, whose tensors must all be dense in `order`, and aligned."""
    for algorithm in ("vectorized", "grid_stride", "naive"):
        plan = _map_plan(card, algorithm, _STEP_THREADS, 1, order, tensors)
        yield Plan(algorithm, "it was asked for", MapLaunch(str(_STEP_THREADS), plan, {}))


def _map_plan(
    card: Card,
    algorithm: str,
    threads: int,
    packs: int,
    order: Sequence[int],
    tensors: Sequence[Placement],
) -> MapPlan:
    shape, pack_size = tensors[0][0], PACK_BYTES // tensors[0][2].itemsize
    resident = card.multiprocessors * _RESIDENT_THREADS // threads
    plan = MapPlan(math.prod(shape), ALGORITHMS.index(algorithm), threads, packs, resident)
    for place, tensor in enumerate(tensors):
        _, _, dtype, aligned = tensor
        dims = dims_along(order, shape, tensor)
        # Raw random bits are integers, and their kernel reads no code.
        plan.dtypes[place] = DTYPE_CODES.get(dtype, -1)
        access = access_to(dims, dtype.itemsize, aligned, pack_size)
        plan.walks[place] = walk(dims, dtype.itemsize, access)
    return plan
