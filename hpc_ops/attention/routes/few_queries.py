"""The decoding kernel, for the forward pass of so few queries that larger tiles would be empty."""

from collections.abc import Iterator
from typing import NamedTuple

from hpc_ops.attention.decoding import launches
from hpc_ops.attention.problem import Call, Problem
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.plans import Plan

_MOST_QUERIES = 16


class FewQueriesLaunch(NamedTuple):
    launch: launches.DecodeLaunch

    def __str__(self) -> str:
        return str(self.launch)

    def run(self, device: int, call: Call) -> None:
        size = call.size
        cache = (
            (call.k, 1, size.depth, True),
            (call.v, 1, size.value_depth, True),
            (*launches.NO_PAGES, size.batch, size.keys),
            launches.FULL,
        )
        fields = cache, launches.NOTHING_APPENDED, size, call.scoring, call.dtype
        self.launch.decode(device, launches.DecodeCall(call.q, call.out, call.lse, *fields))


def forward_plans(card: Card, problem: Problem) -> Iterator[Plan]:
    size = problem.size
    if problem.mask_dtype or problem.has_dropout or problem.longest:
        return
    if size.queries <= _MOST_QUERIES and launches.is_countable(size):
        for option in launches.launches(card, size, problem.dtype.itemsize, problem.band):
            yield Plan("decode", "there are few queries", FewQueriesLaunch(option))
