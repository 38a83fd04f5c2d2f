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
    return 1.9 + 0.389 * byte_count / _MEGABYTE


def gather_tile(traits: GatherTraits, tiling: GatherTiling, loads: int) -> Cost:
    """`loads` of pixels serve the tile's steps."""
    traffic, slow_lines, steps, phases, _, fullness, terms, stores_fp32, scatters, *_ = traits
    pixels, channel_teams, pixel_teams, _, box, pixel_stages, filter_stages, keeps, *_ = tiling
    teams, width = channel_teams * pixel_teams, pixels / 256
    pixel_lines = loads * box / 256 * (1 + 0.195 * traffic.reads_straddle)
    filter_lines = steps * channel_teams * (1 - keeps) / 4
    tensor_cores = steps * teams * fullness * 0.229 * width
    one_team = 0.144 * steps
    intake = (0.0163 + 0.319 * slow_lines) * pixel_lines + 0.274 * filter_lines
    latency = 0.704 * loads / (pixel_stages - 1) + 0.385 * steps * (1 - keeps) / filter_stages
    loop = overlapped(5.26, tensor_cores, one_team, intake, latency)
    loop *= terms * (1 + 0.0238 * (terms > 1))
    scattering = scatters * (1 + 0.86 * traits.is_ragged + 0.378 * (phases > 1))
    store = (0.23 + 0.374 * teams + 1.54 * scattering + 2.8 * traits.has_residual) * (
        1 + 1.19 * stores_fp32
    )
    store = 0.271 + width * (store + 3.36 * traits.activated)
    filter_lines *= 1 + 4.46 * traits.filters_straddle
    return Cost(loop + phases * store, terms * (0.0037 * pixel_lines + 0.00103 * filter_lines))


def gather_load(traits: GatherTraits, tiling: GatherTiling, tile: Cost, tiles: int) -> Load:
    pixels, channel_teams, pixel_teams, *_, blocks, spreads_phases, splits, _ = tiling
    units = tiles * splits * (1 + spreads_phases * (traits.phases - 1))
    share = 1 + spreads_phases * (0.367 * traits.longest_phase + 0.658 / traits.phases - 1)
    time = ceil_div(units, blocks) * tile.time * share / splits
    # Where filters are kept, each block still loads them once.
    kept = tiling.keeps_filters * traits.steps * channel_teams / splits
    time += kept * 0.184 * traits.filters_straddle * blocks / _BLOCKS
    width = pixels / 256
    area = width * channel_teams * pixel_teams
    gathering = 1.29 + 2.64 * area * blocks / _BLOCKS + splits * (0.0747 + 0.657 * area)
    tail = 0.585 * area + (splits > 1) * gathering
    return Load(blocks, time, tiles * tile.cache_time, tail, 1 + 0.00838 * area)


def correlation_step(traits: CorrelationTraits, tiling: CorrelationTiling, lines: int) -> Cost:
    traffic, slow_input_lines, slow_grad_lines, terms, converts, _ = traits
    squares, channel_teams, strip_teams, _, _, stages, *_ = tiling
    loaded = lines / 256 * (1 + 0.484 * traffic.reads_straddle)
    tensor_cores = channel_teams * strip_teams * (0.049 * squares + 0.0183)
    one_team = 0.138
    latency = 0.581 / (stages - 1) / (1 + 0.407 * converts)
    slow = slow_grad_lines * channel_teams / 4 + slow_input_lines * (
        lines / 256 - channel_teams / 4
    )
    step = overlapped(3.28, tensor_cores, one_team, 0.0477 * loaded + 0.238 * slow, latency)
    step *= terms
    return Cost(step + 0.247 * converts * loaded, terms * 0.00246 * loaded / (1 + 6.58 * converts))


def correlation_load(
    traits: CorrelationTraits, tiling: CorrelationTiling, step: Cost, tiles: int, steps: int
) -> Load:
    squares, channel_teams, strip_teams, *_, splits, _ = tiling
    area, blocks = squares * channel_teams * strip_teams, tiles * splits
    waves = ceil_div(blocks, _BLOCKS)
    storing = 0.269 + area * (
        0.169 + (splits == 1) * (0.609 / (channel_teams * strip_teams) + 3.67 * traits.scatters)
    )
    time = waves * (ceil_div(steps, splits) * step.time + storing)
    adding = 1.23 + area * (0.00472 * blocks + 0.00881 * tiles + 0.0442 * tiles * traits.scatters)
    tail = (splits > 1) * (adding + 0.0101 * splits)
    return Load(
        blocks // waves, time, tiles * steps * step.cache_time, tail, 0.973 + 0.00433 * area
    )


def _memory_time(traffic: Traffic) -> float:
    read = 0.349 * traffic.read * (1 + 0.0232 * traffic.reads_straddle)
    return (read + 0.343 * traffic.written * (1 + 0.0258 * traffic.writes_straddle)) / _MEGABYTE


def _total_time(load: Load, memory_time: float) -> float:
    blocks, time, cache_time, tail, memory_factor = load
    # The clock sags as more of the card works.
    time = time * (1 + 0.325 * blocks / _BLOCKS)
    return (
        2.0
        + overlapped(3.11, overlapped(3.79, time, cache_time), memory_factor * memory_time)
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
    # Blocks that share a pixel's cache lines write them in parts.
    memory_factor *= 1 + 0.1 * traffic.writes_straddle * (blocks > tiling.splits) / tiling.channel_teams
    time = overlapped(1.49, time + 0.0438 * squares * depth, squares * (0.157 + 0.0413 * depth))
    return _total_time(
        Load(blocks, time, 1.07 * cache_time, tail, 0.943 * memory_factor), _memory_time(traffic)
    )


def time_together(
    first: Load, second: Load, traffics: tuple[Traffic, Traffic], shared: int
) -> float:
    """Of two kernels side by side, which both read `shared` bytes, the second mostly from L2."""
    both = Load(
        first.blocks + second.blocks,
        overlapped(11.1, first.time + first.tail, second.time),
        0.907 * (first.cache_time + second.cache_time),
        1.04 + 1.15 * second.tail,
        first.memory_factor,
    )
    memory_time = _memory_time(traffics[0]) + _memory_time(traffics[1])
    return _total_time(both, memory_time - 0.243 * shared / _MEGABYTE)
