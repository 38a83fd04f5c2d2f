"""Chooses how a top-k runs: a warp for each slice, a block for each, or a tree of maxima."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import PACK_BYTES, ceil_div, next_power_of_two, round_up
from hpc_ops.runtime.planner import Planner
from hpc_ops.runtime.plans import Plan

ALGORITHMS = ("aten", "radix", "tree", "warp", "thread")
MAX_K = 1024
MAX_THREAD_K = 8
MAX_WARP_WIDTH = 1024
# Kernels keep indices in 32 bits.
MAX_WIDTH = 2**32 - PACK_BYTES

_WARP_SIZE = 32
_SELECT_WARPS = 4  # kSelectWarps in csrc/device/warp_select.cuh
_MAX_THREADS = 1024
_KEY_BYTES = 4
_KEYS_PER_THREAD = (8, 16)
_LOG_FAN_OUTS = (4, 5, 6, 7)
_MAX_LEVELS = 6


class TreeShape(NamedTuple):
    """The struct of this name in csrc/selection/topk.h."""

    levels: int
    log_fan_out: int
    span: int
    stride: int


class BlockConfig(NamedTuple):
    shape: TreeShape
    threads: int
    keys_per_thread: int

    def __str__(self) -> str:
        block = f"{self.threads}x{self.keys_per_thread}"
        levels, log_fan_out = self.shape[:2]
        return f"{1 << log_fan_out}^{levels},{block}" if levels else block


class Problem(NamedTuple):
    slices: int
    width: int
    k: int
    itemsize: int
    # The width, plus room for a dense slice's distance from a 16-byte boundary.
    span: int
    # Whether a slice's elements are neighbours in memory.
    dense: bool


# An estimate in microseconds, and the plan that it is for.
Estimate = tuple[float, Plan]


def propose(card: Card, *fields: Any) -> list[Plan]:
    problem = Problem(*fields)
    if problem.k > MAX_K:
        return [Plan("aten", f"k is above {MAX_K}", vendor=True)]
    if problem.width > MAX_WIDTH:
        return [Plan("aten", "indices do not fit 32 bits", vendor=True)]
    estimates = [
        *_thread_plans(card, problem),
        *_warp_plans(card, problem),
        *_block_plans(card, problem),
    ]
    return [plan for _, plan in sorted(estimates, key=lambda estimate: estimate[0])]


def _thread_plans(card: Card, problem: Problem) -> Iterator[Estimate]:
    slices, width, k, _, _, dense = problem
    if k <= MAX_THREAD_K and width <= MAX_WARP_WIDTH:
        work = width * (1 + next_power_of_two(k))
        yield (
            2 + work * (0.005 + slices / card.multiprocessors * 3e-5),
            Plan("thread", "k is small, and the slices are many"),
        )


def _warp_plans(card: Card, problem: Problem) -> Iterator[Estimate]:
    if problem.width > MAX_WARP_WIDTH:
        return
    capacity = max(next_power_of_two(problem.width), _WARP_SIZE)
    load = problem.slices / card.multiprocessors
    time = 2 + 0.1 * problem.k + load * (0.004 * problem.k + capacity * 6e-5)
    shared_bytes = _SELECT_WARPS * (capacity + problem.k) * _KEY_BYTES
    yield time, Plan("warp", "a slice fits one warp", shared_bytes=shared_bytes)


def _block_plans(card: Card, problem: Problem) -> Iterator[Estimate]:
    slices, _, k, itemsize, span, _ = problem
    load = slices / card.multiprocessors
    for shape, steps in _trees(span, k):
        for keys, threads in dict.fromkeys(
            (keys, round_up(max(ceil_div(max(steps), keys), k // per), _WARP_SIZE))
            for keys in _KEYS_PER_THREAD
            for per in (16, 4, 2, 1)
        ):
            if threads > _MAX_THREADS:
                continue
            time = 2 + len(steps) * (1 + 0.1 * load) + sum(steps) * 3e-4 * max(load, 1)
            time += (keys == 16) * (0.2 if load <= 1 else -0.2)
            if shape.levels:
                time += shape.levels + load * (span * itemsize + shape.stride * 8) / 22e3
                names = "tree", "a tree of maxima rules out most of a slice"
            else:
                names = "radix", "a slice fits one block's registers"
            config = BlockConfig(shape, threads, keys)
            yield time, Plan(*names, config, slices * shape.stride * _KEY_BYTES, 16 * k + 1200)


def _trees(span: int, k: int) -> Iterator[tuple[TreeShape, list[int]]]:
    """Each sensible tree, and the number of keys in each step of its descent."""
    yield TreeShape(0, _LOG_FAN_OUTS[0], span, 0), [span]
    for log_fan_out in _LOG_FAN_OUTS:
        size, stride = span, 0
        for levels in range(1, _MAX_LEVELS + 1):
            size = ceil_div(size, 1 << log_fan_out)
            # The last node may be empty, and the descent needs k that are not.
            if size <= k:
                break
            stride += round_up(size, PACK_BYTES // _KEY_BYTES)
            yield TreeShape(levels, log_fan_out, span, stride), [size, *[k << log_fan_out] * levels]
            if size <= _WARP_SIZE * _KEYS_PER_THREAD[-1]:
                break


planner = Planner("topk", propose)
