"""The host's part in dealing tiles to a persistent grid: see csrc/attention/schedule.cuh."""

from typing import NamedTuple

import torch
from torch import Tensor

from hpc_ops.attention.problem import Call, Problem
from hpc_ops.runtime.layout import ceil_div

# What a section's tiles stream. Both halves of L2 keep a copy, and two sections overlap.
_SECTION_BYTES = 12 * 2**20
_ENTRY_WORDS = 8


class Dealing(NamedTuple):
    """Fills a `Dealing`."""

    hands: int
    section: int


def piece_count(problem: Problem, length: int, tokens: int) -> int:
    """The pieces of one lane. For packed sequences this is the most that there can be."""
    return (
        ceil_div(tokens, length)
        if problem.longest is None
        else tokens // length + problem.size.batch + 2
    )


def deal(resident: int, lanes: int, pieces: int, sharers: int, streamed_bytes: int) -> Dealing:
    """Each `sharers` lanes in a row stream the same `streamed_bytes`."""
    section = sharers * max(_SECTION_BYTES // streamed_bytes, 1)
    # Sections of one size, since a narrow last one could not even out the hands.
    sections = max(lanes // section, 1)
    return Dealing(min(resident, lanes * pieces), sharers * ceil_div(lanes // sharers, sections))


def piece_table(call: Call, whole_pieces: int) -> Tensor | None:
    """For packed sequences, room for the list of their pieces."""
    if call.offsets[0] is None:
        return None
    return call.lse.new_empty(
        (whole_pieces + call.size.batch + 3) * _ENTRY_WORDS, dtype=torch.int32
    )
