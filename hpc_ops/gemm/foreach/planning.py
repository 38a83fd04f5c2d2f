"""Shares a list's products out among the two list kernels and the product op."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from hpc_ops.gemm.foreach.members import BLOCK, Kind
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import ceil_div
from hpc_ops.runtime.planner import Planner
from hpc_ops.runtime.plans import Plan

ALGORITHMS = ("pipelined", "wgmma")

# Each kind of product in a list, with its count.
Census = Sequence[tuple[Kind, int]]


class Kernel(NamedTuple):
    launcher: str
    tile_m: int
    tile_n: int
    # The products in one launch.
    capacity: int
    shared_bytes: int
    # A multiprocessor's microseconds for a block of K and for a tile's ends, on Hopper.
    step: float
    ends: float
    # How much longer a tile takes than its share of a full multiprocessor's time.
    latency: float

    def __str__(self) -> str:
        return f"{self.tile_m}x{self.tile_n}"

    def tile_time(self, kind: Kind) -> float:
        return self.ends + kind.k_blocks * self.step

    def tiles(self, kind: Kind) -> int:
        down = ceil_div(kind.m_blocks * BLOCK, self.tile_m)
        return down * ceil_div(kind.n_blocks * BLOCK, self.tile_n)


_HOPPER = (
    Kernel("foreach_mm_sm90", 128, 256, 60, 206 * 1024, 0.66, 0.9, 1.0),
    Kernel("foreach_mm_sm90", 128, 128, 60, 204 * 1024, 0.36, 0.6, 0.9),
    Kernel("foreach_mm_sm90", 64, 64, 60, 198 * 1024, 0.15, 0.6, 0.7),
)
_PORTABLE = {
    "half": (
        Kernel("foreach_mm", 64, 64, 424, 72 * 1024, 0.39, 1.0, 1.3),
        Kernel("foreach_mm", 64, 128, 424, 60 * 1024, 0.58, 0.9, 1.8),
    ),
    "tf32": (Kernel("foreach_mm", 64, 64, 424, 72 * 1024, 0.65, 0.7, 1.8),),
    "fp32": (Kernel("foreach_mm", 64, 64, 424, 72 * 1024, 1.6, 0.7, 1.5),),
}

_LAUNCH_US = 1.4
_BYTES_PER_US = 2.8e6
# The product op's microseconds for a cube of blocks on one multiprocessor of an H100.
_ALONE_STEP = {"half": 0.076, "tf32": 0.19, "fp32": 0.65}
# More than the device's time for a small product, since a call costs the host much more.
_ALONE_US = 5.0
_MOST_BLOCKS = 2**24


class Sharing(NamedTuple):
    """The kernel for each kind of product; None stands for the product op."""

    kernels: dict[Kind, Kernel | None]
    multiprocessors: int

    def __str__(self) -> str:
        used = sorted({kernel for kernel in self.kernels.values() if kernel}, reverse=True)
        return "+".join(map(str, used)) or "alone"

    def __hash__(self) -> int:
        return hash(str(self))


def propose(card: Card, dtype: torch.dtype, tf32: bool, census: Census) -> list[Plan]:
    precision = "half" if dtype.itemsize == 2 else "tf32" if tf32 else "fp32"
    portable = _PORTABLE[precision]
    hopper = _HOPPER if card.is_hopper and any(kind.aligned for kind, _ in census) else ()
    # Elsewhere the product op has no better instructions than the list has.
    alone_step = _ALONE_STEP[precision] if card.is_hopper else 0.8 * portable[0].step
    timed: dict[str, tuple[float, Plan]] = {}
    for for_aligned in (*hopper, None):
        for for_others in portable:
            choices = [(kind.aligned and for_aligned) or for_others for kind, _ in census]
            time, kernels = _shared_out(card, census, choices, dtype.itemsize, alone_step)
            sharing = Sharing(kernels, card.multiprocessors)
            shared = max((kernel.shared_bytes for kernel in kernels.values() if kernel), default=0)
            algorithm = "wgmma" if for_aligned else "pipelined"
            plan = Plan(algorithm, f"modelled at {time:.1f} us", sharing, 0, shared)
            timed.setdefault(plan.name, (time, plan))
    return [plan for _, plan in sorted(timed.values(), key=lambda pair: pair[0])]


def _shared_out(
    card: Card, census: Census, choices: Sequence[Kernel], itemsize: int, alone_step: float
) -> tuple[float, dict[Kind, Kernel | None]]:
    """Takes the products out of the list that are faster alone. Returns the likely time too."""
    total = 0.0
    kernels: dict[Kind, Kernel | None] = {}
    # For each kernel: the time if its tiles were spread evenly, and that of its longest tile.
    loads: dict[Kernel, tuple[float, float]] = {}
    shallow_first = sorted(zip(census, choices, strict=True), key=lambda pair: pair[0][0].k_blocks)
    for (kind, count), kernel in shallow_first:
        m, n, k, _ = kind
        memory = (m * k + n * k + m * n) * BLOCK**2 * itemsize / _BYTES_PER_US
        alone = count * (_ALONE_US + max(m * n * k * alone_step / card.multiprocessors, memory))
        tile = kernel.tile_time(kind)
        even, longest = loads.get(kernel, (0.0, 0.0))
        each = max(kernel.tiles(kind) * tile / card.multiprocessors, memory)
        more = even + count * (each + _LAUNCH_US / kernel.capacity)
        added = _list_time(more, tile * kernel.latency) - _list_time(even, longest)
        is_only = len(census) == count == 1
        if is_only or alone < added or max(m * n, k) > _MOST_BLOCKS:
            kernels[kind], total = None, total + alone
        else:
            kernels[kind], loads[kernel] = kernel, (more, tile * kernel.latency)
    return total + sum(_LAUNCH_US + _list_time(*load) for load in loads.values()), kernels


def _list_time(even: float, longest: float) -> float:
    return max(even + 0.3 * longest, longest)


planner = Planner("foreach_mm", propose)
