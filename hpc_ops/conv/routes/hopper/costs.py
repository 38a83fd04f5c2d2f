"""Models of the kernels' times in microseconds, fitted on an H100."""

from typing import NamedTuple

from hpc_ops.conv.routes.hopper.operands import Rearrangement
from hpc_ops.conv.routes.hopper.tilings import CorrelationTiling, GatherTiling
from hpc_ops.gemm.routes.concurrency import overlapped
from hpc_ops.runtime.layout import ceil_div

_BLOCKS = 132
_MEGABYTE = 10**6


class Traffic(NamedTuple):
    """The bytes that must pass to and from memory."""

    read: int
    written: int
    # Whether pixels straddle cache lines.
    reads_straddle: bool
    writes_straddle: bool


class GatherTraits(NamedTuple):
    """What a pass's time depends on, besides its tiling."""

    traffic: Traffic
    slow_lines: float
    # Of a tile, in all its phases.
    steps: int
    phases: int
    # The share of them that the longest phase has.
    longest_phase: float
    # The share of a step's instructions that there are channels for.
    fullness: float
    terms: int
    stores_fp32: bool
    # Whether stores go element by element, and whether they do so along the channels.
    scatters: bool
    is_ragged: bool
    filters_straddle: bool
    activated: bool
    has_residual: bool


class CorrelationTraits(NamedTuple):
    traffic: Traffic
    slow_input_lines: float
    slow_grad_lines: float
    terms: int
    converts: bool
    scatters: bool


class Cost(NamedTuple):
    """Of a tile, or of a step."""

    time: float
    # The time that it takes of L2, which all blocks share.
    cache_time: float


class Load(NamedTuple):
    """What a kernel asks of the card."""

    blocks: int
    # Of the busiest block.
    time: float
    cache_time: float
    # What follows the sums, when memory is idle.
    tail: float
    # Large tiles come to memory in bursts, and in a worse order.
    memory_factor: float


def copy_time(*copies: Rearrangement | None) -> float:
    moved = sum(c.elements * c.element_bytes + c.target_bytes for c in copies if c)
    return moved and _rearranging_time(moved)


def _rearranging_time(byte_count: int) -> float:
    return 1.95 + 0.394 * byte_count / _MEGABYTE


def gather_tile(traits: GatherTraits, tiling: GatherTiling, loads: int) -> Cost:
    """`loads` of pixels serve the tile's steps."""
    traffic, slow_lines, steps, phases, _, fullness, terms, stores_fp32, scatters, *_ = traits
    pixels, channel_teams, pixel_teams, _, box, pixel_stages, filter_stages, keeps, *_ = tiling
    teams, width = channel_teams * pixel_teams, pixels / 256
    pixel_lines = loads * box / 256 * (1 + 0.183 * traffic.reads_straddle)
    filter_lines = steps * channel_teams * (1 - keeps) / 4
    tensor_cores = steps * teams * fullness * 0.228 * width
    one_team = 0.145 * steps
    intake = (0.00539 + 0.315 * slow_lines) * pixel_lines + 0.273 * filter_lines
    latency = 0.69 * loads / (pixel_stages - 1) + 0.421 * steps * (1 - keeps) / filter_stages
    loop = overlapped(5.04, tensor_cores, one_team, intake, latency)
    loop *= terms * (1 + 0.0381 * (terms > 1))
    scattering = scatters * (1 + 0.898 * traits.is_ragged + 0.914 * (phases > 1))
    store = (0.197 + 0.388 * teams + 1.35 * scattering + 3.29 * traits.has_residual) * (
        1 + 1.42 * stores_fp32
    )
    store = 0.34 + width * (store + 3.27 * traits.activated)
    filter_lines *= 1 + 8.43 * traits.filters_straddle
    return Cost(loop + phases * store, terms * (0.0037 * pixel_lines + 0.000561 * filter_lines))


def gather_load(traits: GatherTraits, tiling: GatherTiling, tile: Cost, tiles: int) -> Load:
    pixels, channel_teams, pixel_teams, *_, blocks, spreads_phases, splits, _ = tiling
    units = tiles * splits * (1 + spreads_phases * (traits.phases - 1))
    share = 1 + spreads_phases * (0.367 * traits.longest_phase + 0.676 / traits.phases - 1)
    time = ceil_div(units, blocks) * tile.time * share / splits
    # Where filters are kept, each block still loads them once.
    kept = tiling.keeps_filters * traits.steps * channel_teams / splits
    time += kept * 0.175 * traits.filters_straddle * blocks / _BLOCKS
    width = pixels / 256
    area = width * channel_teams * pixel_teams
    gathering = 1.35 + 2.99 * area * blocks / _BLOCKS + splits * (0.0932 + 0.588 * area)
    tail = 0.725 * area + (splits > 1) * gathering
    return Load(blocks, time, tiles * tile.cache_time, tail, 1 + 0.00223 * area)


def correlation_step(traits: CorrelationTraits, tiling: CorrelationTiling, lines: int) -> Cost:
    traffic, slow_input_lines, slow_grad_lines, terms, converts, _ = traits
    squares, channel_teams, strip_teams, _, _, stages, *_ = tiling
    loaded = lines / 256 * (1 + 0.512 * traffic.reads_straddle)
    tensor_cores = channel_teams * strip_teams * (0.0487 * squares + 0.0181)
    one_team = 0.14
    latency = 0.668 / (stages - 1) / (1 + 0.615 * converts)
    slow = slow_grad_lines * channel_teams / 4 + slow_input_lines * (
        lines / 256 - channel_teams / 4
    )
    step = overlapped(3.33, tensor_cores, one_team, 0.0531 * loaded + 0.228 * slow, latency)
    step *= terms
    return Cost(step + 0.256 * converts * loaded, terms * 0.00239 * loaded / (1 + 9.54 * converts))


def correlation_load(
    traits: CorrelationTraits, tiling: CorrelationTiling, step: Cost, tiles: int, steps: int
) -> Load:
    squares, channel_teams, strip_teams, *_, splits, _ = tiling
    area, blocks = squares * channel_teams * strip_teams, tiles * splits
    waves = ceil_div(blocks, _BLOCKS)
    storing = 0.381 + area * (
        0.201 + (splits == 1) * (0.584 / (channel_teams * strip_teams) + 3.16 * traits.scatters)
    )
    time = waves * (ceil_div(steps, splits) * step.time + storing)
    adding = 1.29 + area * (0.00452 * blocks + 0.00671 * tiles + 0.0434 * tiles * traits.scatters)
    tail = (splits > 1) * (adding + 0.0114 * splits)
    return Load(blocks // waves, time, tiles * steps * step.cache_time, tail, 0.889 + 0.0056 * area)


def _memory_time(traffic: Traffic) -> float:
    read = 0.357 * traffic.read * (1 + 0.0311 * traffic.reads_straddle)
    return (read + 0.356 * traffic.written * (1 + 0.0262 * traffic.writes_straddle)) / _MEGABYTE


def _total_time(load: Load, memory_time: float) -> float:
    blocks, time, cache_time, tail, memory_factor = load
    # The clock sags as more of the card works.
    time = time * (1 + 0.326 * blocks / _BLOCKS)
    return (
        1.84
        + overlapped(3.43, overlapped(3.5, time, cache_time), memory_factor * memory_time)
        + tail
    )


def time_alone(load: Load, traffic: Traffic) -> float:
    return _total_time(load, _memory_time(traffic))


def pass_back_time(
    load: Load, tiling: CorrelationTiling, steps: int, depth: int, traffic: Traffic
) -> float:
    """`load` is that of the weight's gradient alone, and `depth` the incoming one's squares."""
    blocks, time, cache_time, tail, memory_factor = load
    squares = ceil_div(steps, tiling.splits) * tiling.channel_teams
    # Blocks that share pixels write each in parts, and its cache lines too if they straddle.
    parted = (blocks > tiling.splits) / tiling.channel_teams
    memory_factor *= 1 + parted * (0.0203 + 0.0872 * traffic.writes_straddle)
    time = overlapped(1.57, time + 0.016 * squares * depth, squares * (0.156 + 0.0842 * depth))
    return _total_time(
        Load(blocks, time, 0.424 * cache_time, tail, 1.04 * memory_factor), _memory_time(traffic)
    )


def time_together(
    first: Load, second: Load, traffics: tuple[Traffic, Traffic], shared: int
) -> float:
    """Of two kernels side by side, which both read `shared` bytes, the second mostly from L2."""
    both = Load(
        first.blocks + second.blocks,
        overlapped(9.98, first.time + first.tail, second.time),
        0.875 * (first.cache_time + second.cache_time),
        0.94 + 1.18 * second.tail,
        first.memory_factor,
    )
    memory_time = _memory_time(traffics[0]) + _memory_time(traffics[1])
    return _total_time(both, memory_time - 0.266 * shared / _MEGABYTE)
