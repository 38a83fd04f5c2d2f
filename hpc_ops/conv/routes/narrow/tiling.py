"""How the kernels' tiles are chosen, and what each choice costs."""

from collections.abc import Iterator, Sequence
from operator import mul
from typing import NamedTuple

from hpc_ops.conv.problem import Problem
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import PACK_BYTES, ceil_div, round_up

WARPS = 8
# What the driver keeps of a multiprocessor's shared memory for each block.
_RESERVED_BYTES = 1024


class Tiling(NamedTuple):
    """Fills a `Tiling` of csrc/conv/narrow/narrow.h."""

    images: int
    rows: int
    columns: int
    slabs: int
    workers: int
    shared_bytes: int


class Setting(NamedTuple):
    card: Card
    problem: Problem
    x_is_planar: bool
    y_is_planar: bool


class Kernel(NamedTuple):
    name: str
    # On a multiprocessor, as its registers allow.
    most_blocks: int
    # Microseconds for each of a choice's `amounts`, fitted on an H100.
    prices: tuple[float, ...]


class Work(NamedTuple):
    """Of a block, in thousands: once for the weights, and then for each tile."""

    weights: float
    # Elements that move in packs, and one at a time.
    packed: float
    single: float
    # Matrix instructions; and the same if every warp had as many as the busiest.
    products: float
    longest: float
    # Results that take the long way out.
    finished: float = 0


class Choice(NamedTuple):
    microseconds: float
    kernel: Kernel
    tiling: Tiling
    amounts: tuple[float, ...]
    # Of a weight gradient, for each worker.
    parts: int


def pitch_of(channels: int) -> int:
    return 2 * channels + PACK_BYTES


def span_of(outputs: int, stride: int, taps: int, dilation: int) -> int:
    return (outputs - 1) * stride + (taps - 1) * dilation + 1


def even_sides(size: int, limits: Sequence[int], multiple: int = 1) -> set[int]:
    """For each limit, the shortest side that covers `size` in as few tiles."""
    return {round_up(ceil_div(size, ceil_div(size, limit)), multiple) for limit in limits}


def moved(elements: int, is_packed: bool) -> tuple[float, float]:
    return (elements / 1e3, 0) if is_packed else (0, elements / 1e3)


def finishes_slowly(problem: Problem) -> bool:
    """ReLU does not, unless backward follows, but a plan is not told which activation it gets."""
    return problem.activated or problem.residual is not None


def choice(
    setting: Setting,
    kernel: Kernel,
    extent: tuple[int, int, int],
    tile: tuple[int, int, int],
    slabs: int,
    shared_bytes: int,
    work: Work,
    parts: int = 0,
) -> Iterator[Choice]:
    """One, if the tile fits."""
    card, g = setting.card, setting.problem.geometry
    room = (card.shared_bytes + _RESERVED_BYTES) // (shared_bytes + _RESERVED_BYTES)
    if not room:
        return
    tiles = ceil_div(extent[0], tile[0]) * ceil_div(extent[1], tile[1])
    tiles *= ceil_div(extent[2], tile[2])
    most_workers = max(1, min(room, kernel.most_blocks) * card.multiprocessors // slabs)
    workers = min(tiles, most_workers)
    # A block's own tiles follow one another, and those of a multiprocessor share its units.
    own = ceil_div(tiles, workers)
    shared = max(own, ceil_div(tiles * slabs, card.multiprocessors))
    weights, packed, single, products, longest, finished = work
    amounts = (
        1,
        weights,
        weights * ceil_div(workers * slabs, card.multiprocessors),
        own,
        own * packed,
        own * single,
        own * longest,
        shared * packed,
        shared * single,
        shared * products,
        shared * finished,
        shared * longest,
        packed + single,
        longest,
        (g.x_elements + g.y_elements) / 1e6,
        # A block that has a multiprocessor to itself leaves it idle while it waits for a tile.
        (room == 1) * own * (packed + single),
    )
    time = sum(map(mul, amounts, kernel.prices))
    yield Choice(time, kernel, Tiling(*tile, slabs, workers, shared_bytes), amounts, parts)
