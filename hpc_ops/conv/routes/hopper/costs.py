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
    # The share of a step's instructions that there are channels for.
    fullness: float
    terms: int
    stores_fp32: bool
    scatters: bool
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
    return 7.41 + 0.303 * byte_count / _MEGABYTE


def gather_tile(traits: GatherTraits, tiling: GatherTiling, loads: int) -> Cost:
    """`loads` of pixels serve the tile's steps."""
    traffic, steps, phases, fullness, terms, stores_fp32, scatters, activated, has_residual = traits
    pixels, channel_teams, pixel_teams, _, box, pixel_stages, filter_stages, keeps, *_ = tiling
    teams, width = channel_teams * pixel_teams, pixels / 256
    pixel_lines = loads * box / 256 * (1 + 0.797 * traffic.reads_straddle)
    filter_lines = steps * channel_teams * (1 - keeps) / 4
    tensor_cores = steps * teams * fullness * (0.25 * width + 0.00742)
    one_team = steps * (0.122 + 0.0127 * width * fullness)
    intake = 0.105 * pixel_lines + 0.316 * filter_lines
    latency = 0.846 * loads / (pixel_stages - 1) + 0.0608 * steps * (1 - keeps) / filter_stages
    loop = overlapped(5.56, tensor_cores, one_team, intake, latency)
    loop *= terms * (1 + 0.0376 * (terms > 1))
    store = (0.544 + 0.235 * teams + 1.19 * scatters + 1.0 * has_residual) * (1 + 1.33 * stores_fp32)
    store = 0.299 + width * (store + 1.5 * activated)
    return Cost(loop + phases * store, terms * (0.00279 * pixel_lines + 0.00123 * filter_lines))


def gather_load(traits: GatherTraits, tiling: GatherTiling, tile: Cost, tiles: int) -> Load:
    pixels, channel_teams, pixel_teams, *_, blocks, spreads_phases, splits = tiling[:11]
    shares = splits * (1 + spreads_phases * (traits.phases - 1))
    time = ceil_div(tiles * shares, blocks) * tile.time / shares * (1 + 0.715 * spreads_phases)
    width = pixels / 256
    area = width * channel_teams * pixel_teams
    gathering = 1.17 + 0.578 * width + 2.51 * area * blocks / _BLOCKS + splits * (0.0402 + 0.501 * area)
    tail = 0.314 * area + (splits > 1) * gathering
    return Load(blocks, time, tiles * tile.cache_time, tail)


def correlation_step(traits: CorrelationTraits, tiling: CorrelationTiling, lines: int) -> Cost:
    traffic, terms, converts, _ = traits
    squares, channel_teams, strip_teams, _, _, stages, *_ = tiling
    loaded = lines / 256 * (1 + 0.573 * traffic.reads_straddle) * (1 + converts * 0.3)
    tensor_cores = channel_teams * strip_teams * (0.0591 * squares + 0.0028)
    one_team = 0.122 + 0.0152 * squares
    latency = 0.716 / (stages - 1) / (1 + 1.0 * converts)
    step = overlapped(3.82, tensor_cores, one_team, 0.121 * loaded, latency)
    step *= terms * (1 + 0.03 * (terms > 1))
    return Cost(step + 0.3 * converts * loaded, terms * 0.00238 * loaded / (1 + 1.0 * converts))


def correlation_load(
    traits: CorrelationTraits, tiling: CorrelationTiling, step: Cost, tiles: int, steps: int
) -> Load:
    squares, channel_teams, strip_teams, *_, splits, _ = tiling
    area, blocks = squares * channel_teams * strip_teams, tiles * splits
    waves = ceil_div(blocks, _BLOCKS)
    storing = 0.622 + area * (0.0963 + (splits == 1) * (0.16 + 1.0 * traits.scatters))
    time = waves * (ceil_div(steps, splits) * step.time + storing)
    adding = 1.02 + area * (0.00761 * blocks + 0.00232 * tiles + 0.0199 * tiles * traits.scatters)
    tail = (splits > 1) * (adding + 0.015 * splits)
    return Load(blocks / waves, time, tiles * steps * step.cache_time, tail)


def _memory_time(traffic: Traffic) -> float:
    read = 0.347 * traffic.read * (1 + 0.013 * traffic.reads_straddle)
    return (read + 0.352 * traffic.written * (1 + 0.217 * traffic.writes_straddle)) / _MEGABYTE


def _total_time(load: Load, memory_time: float) -> float:
    blocks, time, cache_time, tail = load
    # The clock sags as more of the card works, for longer.
    time = time * (1 + 0.219 * blocks / _BLOCKS * time / (time + 0.36))
    return 2.22 + overlapped(3.37, time, cache_time, memory_time) + tail


def time_alone(load: Load, traffic: Traffic) -> float:
    return _total_time(load, _memory_time(traffic))


def time_together(first: Load, second: Load, traffics: tuple[Traffic, Traffic], shared: int) -> float:
    """Of two kernels side by side, which both read `shared` bytes, the second mostly from L2."""
    both = Load(
        first.blocks + second.blocks,
        overlapped(12.0, first.time + first.tail, second.time),
        1.0 * (first.cache_time + second.cache_time),
        0.3 + 1.0 * second.tail,
    )
    memory_time = _memory_time(traffics[0]) + _memory_time(traffics[1])
    return _total_time(both, memory_time - 0.25 * shared / _MEGABYTE)
