"""How the two kernels cut their work. The records fill their namesakes in implicit.h."""

from enum import IntEnum
from typing import NamedTuple

from hpc_ops.conv.routes.hopper.operands import LINE_BYTES, SIDE, SQUARE_BYTES
from hpc_ops.runtime.layout import round_up

MAX_STAGES = 12
GATHER_HEADER_BYTES, CORRELATION_HEADER_BYTES = 21 * 1024, 5 * 1024


def box_bytes(pixels: int) -> int:
    return round_up(pixels, 8) * LINE_BYTES


class Reuse(IntEnum):
    NONE = 0
    ROW = 1
    ALL = 2


class GatherTiling(NamedTuple):
    pixels: int
    channel_teams: int
    pixel_teams: int
    reuse: Reuse
    box_pixels: int
    pixel_stages: int
    filter_stages: int
    keeps_filters: bool
    blocks: int
    spreads_phases: bool
    splits: int
    lead_nanoseconds: int = 0

    @property
    def shared_bytes(self) -> int:
        filters = self.filter_stages * self.channel_teams * SQUARE_BYTES
        return GATHER_HEADER_BYTES + self.pixel_stages * box_bytes(self.box_pixels) + filters

    def __str__(self) -> str:
        name = f"{self.channel_teams * SIDE}x{self.pixel_teams}x{self.pixels}"
        name += ("", "/row", "/halo")[self.reuse] + "/phases" * self.spreads_phases
        return name + f"/split{self.splits}" * (self.splits > 1)


class CorrelationTiling(NamedTuple):
    squares: int
    channel_teams: int
    strip_teams: int
    reuses: bool
    box_pixels: int
    stages: int
    splits: int
    runs_beside: bool

    @property
    def stage_lines(self) -> int:
        """Of 64 channels each."""
        strip = round_up(self.box_pixels, 8) * (1 if self.reuses else self.squares)
        return self.channel_teams * SIDE + self.strip_teams * strip

    def __str__(self) -> str:
        name = f"{self.channel_teams * SIDE}x{self.strip_teams}x{self.squares * SIDE}"
        return name + "/row" * self.reuses + f"/split{self.splits}" * (self.splits > 1)
