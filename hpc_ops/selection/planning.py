"""Chooses how a top-k runs: a thread, a warp or a block for each slice, or a tree of maxima."""

import math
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


# A time in microseconds, and the plan that it is for. Each time is a latency plus a cost for each
# slice of a multiprocessor's `load`. The constants are fits to timings on an H200.
Estimate = tuple[float, Plan]


def propose(card: Card, *fields: Any) -> list[Plan]:
    problem = Problem(*fields)
    if problem.k > MAX_K:
        return [Plan("aten", f"k is above {MAX_K}", vendor=True)]
    if problem.width > MAX_WIDTH:
        return [Plan("aten", "indices do not fit 32 bits", vendor=True)]
    load = problem.slices / card.multiprocessors
    kinds = (_thread_plans, _warp_plans, _block_plans)
    estimates = [estimate for plans in kinds for estimate in plans(problem, load)]
    return [plan for _, plan in sorted(estimates, key=lambda estimate: estimate[0])]


def _thread_plans(problem: Problem, load: float) -> Iterator[Estimate]:
    _, width, k, itemsize, _, dense = problem
    if k > MAX_THREAD_K or width > MAX_WARP_WIDTH:
        return
    reads, capacity = round_up(width, 8), next_power_of_two(k)
    latency = 2.2 + reads * (0.04 + 0.005 * capacity)
    # The results of dense slices are written far apart.
    cost = 7e-4 + 2.7e-5 * reads * (itemsize + capacity) + 1.3e-4 * k * k * dense
    yield latency + load * cost, Plan("thread", "k is small, and the slices are many")


def _warp_plans(problem: Problem, load: float) -> Iterator[Estimate]:
    _, width, k, _, _, dense = problem
    if width > MAX_WARP_WIDTH:
        return
    capacity = max(next_power_of_two(width), _WARP_SIZE)
    latency = 1.6 + 0.09 * k + 7e-4 * capacity
    cost = 0.013 + 0.0035 * k + 1e-4 * capacity + 5e-4 * width * (not dense)
    shared_bytes = _SELECT_WARPS * (capacity + k) * _KEY_BYTES
    yield latency + load * cost, Plan("warp", "a slice fits one warp", shared_bytes=shared_bytes)


def _block_plans(problem: Problem, load: float) -> Iterator[Estimate]:
    # An index and two sort entries for each winner, and BlockSelect.
    shared_bytes = round_up(problem.k, _WARP_SIZE) * (4 + 4 * problem.itemsize) + 1200
    for shape, steps in _trees(problem.span, problem.k):
        workspace_bytes = problem.slices * shape.stride * _KEY_BYTES
        if shape.levels:
            names = "tree", "a tree of maxima rules out most of a slice"
        else:
            names = "radix", "a slice fits one block's registers"
        for threads, keys in _blocks(max(steps), problem.k):
            config = BlockConfig(shape, threads, keys)
            time = _block_time(problem, load, config, steps)
            yield time, Plan(*names, config, workspace_bytes, shared_bytes)


def _block_time(problem: Problem, load: float, config: BlockConfig, steps: list[int]) -> float:
    _, width, k, itemsize, _, dense = problem
    shape, threads, keys = config
    waves = math.ceil(load / (_MAX_THREADS // threads))
    latency = len(steps) * (1.3 + 0.13 * keys) + 0.12 * ceil_div(k, threads) * k.bit_length()
    selection = 1.3e-4 * sum(steps) + 8e-4 * steps[-1] * (not dense)
    sort = 4e-5 * itemsize * k * k.bit_length()
    time = 1.7 + waves * latency + max(load, 1) * selection + load * sort
    # Small blocks finish faster than the card can start them.
    time = max(time, 3.5 + 0.16 * load)
    if shape.levels:
        time += shape.levels * (0.5 + 4 * min(load, 1) * (not dense))
        time += load * (3.8e-5 * width * itemsize + 5.7e-4 * shape.stride)
    return time


def _blocks(capacity: int, k: int) -> Iterator[tuple[int, int]]:
    """Threads, and keys for each, that hold `capacity` keys. More threads shorten the sort."""
    for keys in _KEYS_PER_THREAD:
        counts = {max(ceil_div(capacity, keys), k // winners) for winners in (8, 3, 1)}
        for threads in sorted({round_up(count, _WARP_SIZE) for count in counts}):
            if threads <= _MAX_THREADS:
                yield threads, keys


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
