"""The host's part in dealing tiles to a persistent grid: see csrc/attention/schedule.cuh."""

from typing import NamedTuple

import torch
from torch import Tensor

from hpc_ops.attention.problem import FAR, Call, Problem
from hpc_ops.runtime.layout import ceil_div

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


def deal(resident: int, lanes: int, pieces: int, rounds: int = 2) -> Dealing:
    """Two rounds are the least over which a section's costs even out, and so the least for L2."""
    section = max(round(rounds * resident / pieces), 1)
    # A narrow last section would leave the hands uneven.
    return Dealing(min(resident, lanes * pieces), ceil_div(lanes, max(lanes // section, 1)))


def section_rounds(problem: Problem) -> int:
    """For a persistent grid: none if tiles cost the same, and more for the mix of packed ones."""
    if problem.longest is not None:
        return 8
    return 0 if problem.band[:2] == (FAR, FAR) and problem.mask_dtype is None else 2


def piece_table(call: Call, whole_pieces: int) -> Tensor | None:
    """For packed sequences, room for the list of their pieces."""
    if call.offsets[0] is None:
        return None
    return call.lse.new_empty(
        (whole_pieces + call.size.batch + 3) * _ENTRY_WORDS, dtype=torch.int32
    )
