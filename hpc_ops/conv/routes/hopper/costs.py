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


def copy_time(*copies: Rearrangement | None) -> float:
    moved = sum(c.elements * c.element_bytes + c.target_bytes for c in copies if c)
    return moved and _rearranging_time(moved)


def _rearranging_time(byte_count: int) -> float:
    return 2.7 + 0.379 * byte_count / _MEGABYTE


def gather_tile(traits: GatherTraits, tiling: GatherTiling, loads: int) -> Cost:
    """`loads` of pixels serve the tile's steps."""
    traffic, steps, phases, _, fullness, terms, stores_fp32, scatters, *_ = traits
    pixels, channel_teams, pixel_teams, _, box, pixel_stages, filter_stages, keeps, *_ = tiling
    teams, width = channel_teams * pixel_teams, pixels / 256
    pixel_lines = loads * box / 256 * (1 + 0.353 * traffic.reads_straddle)
    filter_lines = steps * channel_teams * (1 - keeps) / 4
    tensor_cores = steps * teams * fullness * (0.227 * width + 0.000596)
    one_team = steps * (0.128 + 0.000562 * width * fullness)
    intake = 0.14 * pixel_lines + 0.224 * filter_lines
    latency = 0.693 * loads / (pixel_stages - 1) + 0.352 * steps * (1 - keeps) / filter_stages
    loop = overlapped(5.71, tensor_cores, one_team, intake, latency)
    loop *= terms * (1 + 0.0674 * (terms > 1))
    scattering = scatters * (1 + 1.0 * traits.is_ragged + 1.75 * (phases > 1))
    store = (0.253 + 0.472 * teams + 0.889 * scattering + 3.52 * traits.has_residual) * (
        1 + 0.881 * stores_fp32
    )
    store = 0.295 + width * (store + 2.42 * traits.activated)
    filter_lines *= 1 + 1.88 * traits.filters_straddle
    return Cost(loop + phases * store, terms * (0.00336 * pixel_lines + 0.00178 * filter_lines))


def gather_load(traits: GatherTraits, tiling: GatherTiling, tile: Cost, tiles: int) -> Load:
    pixels, channel_teams, pixel_teams, *_, blocks, spreads_phases, splits = tiling[:11]
    units = tiles * splits * (1 + spreads_phases * (traits.phases - 1))
    share = 1 + spreads_phases * (0.256 * traits.longest_phase + 0.742 / traits.phases - 1)
    time = ceil_div(units, blocks) * tile.time * share / splits
    # Where filters are kept, each block still loads them once.
    kept = tiling.keeps_filters * traits.steps * channel_teams / splits
    time += kept * (0.00392 + 0.169 * traits.filters_straddle * blocks / _BLOCKS)
    width = pixels / 256
    area = width * channel_teams * pixel_teams
    gathering = (
        1.13 + 0.212 * width + 2.69 * area * blocks / _BLOCKS + splits * (0.0322 + 0.605 * area)
    )
    tail = 0.49 * area + (splits > 1) * gathering
    return Load(blocks, time, tiles * tile.cache_time, tail)


def correlation_step(traits: CorrelationTraits, tiling: CorrelationTiling, lines: int) -> Cost:
    traffic, terms, converts, _ = traits
    squares, channel_teams, strip_teams, _, _, stages, *_ = tiling
    loaded = lines / 256 * (1 + 0.238 * traffic.reads_straddle) * (1 + converts * 0.256)
    tensor_cores = channel_teams * strip_teams * (0.0499 * squares + 0.0137)
    one_team = 0.129 + 0.000434 * squares
    latency = 0.669 / (stages - 1) / (1 + 0.937 * converts)
    step = overlapped(2.84, tensor_cores, one_team, 0.0946 * loaded, latency)
    step *= terms * (1 + 0.00387 * (terms > 1))
    return Cost(step + 0.214 * converts * loaded, terms * 0.00284 * loaded / (1 + 4.48 * converts))


def correlation_load(
    traits: CorrelationTraits, tiling: CorrelationTiling, step: Cost, tiles: int, steps: int
) -> Load:
    squares, channel_teams, strip_teams, *_, splits, _ = tiling
    area, blocks = squares * channel_teams * strip_teams, tiles * splits
    waves = ceil_div(blocks, _BLOCKS)
    storing = 0.242 + area * (0.225 + (splits == 1) * (0.121 + 4.25 * traits.scatters))
    time = waves * (ceil_div(steps, splits) * step.time + storing)
    adding = 0.658 + area * (0.00414 * blocks + 0.00826 * tiles + 0.0386 * tiles * traits.scatters)
    tail = (splits > 1) * (adding + 0.0169 * splits)
    return Load(blocks // waves, time, tiles * steps * step.cache_time, tail)


def _memory_time(traffic: Traffic) -> float:
    read = 0.351 * traffic.read * (1 + 0.051 * traffic.reads_straddle)
    return (read + 0.356 * traffic.written * (1 + 0.112 * traffic.writes_straddle)) / _MEGABYTE


def _total_time(load: Load, memory_time: float) -> float:
    blocks, time, cache_time, tail = load
    # The clock sags as more of the card works, for longer.
    time = time * (1 + 0.322 * blocks / _BLOCKS * time / (time + 0.00731))
    return 2.55 + overlapped(4.05, time, cache_time, memory_time) + tail


def time_alone(load: Load, traffic: Traffic) -> float:
    return _total_time(load, _memory_time(traffic))


def time_together(
    first: Load, second: Load, traffics: tuple[Traffic, Traffic], shared: int
) -> float:
    """Of two kernels side by side, which both read `shared` bytes, the second mostly from L2."""
    both = Load(
        first.blocks + second.blocks,
        overlapped(25.1, first.time + first.tail, second.time),
        1.06 * (first.cache_time + second.cache_time),
        1.27 + 1.15 * second.tail,
    )
    memory_time = _memory_time(traffics[0]) + _memory_time(traffics[1])
    return _total_time(both, memory_time - 0.181 * shared / _MEGABYTE)
