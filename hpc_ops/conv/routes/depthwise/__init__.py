"""`depthwise`: one channel in each group."""

from heapq import nsmallest
from operator import attrgetter

from hpc_ops.conv.formats import NCHW, NHWC
from hpc_ops.conv.problem import Offer, Problem
from hpc_ops.conv.routes.depthwise import banded, general, lines, rolling, sliding
from hpc_ops.conv.routes.depthwise.task import offer, task_of
from hpc_ops.runtime.cards import Card

# The plans kept for each family of kernels.
_RIVALS = 2


def offers(card: Card, problem: Problem) -> list[Offer]:
    if problem.geometry.group_channels != 1:
        return []
    tasks = [task_of(problem, format) for format in (NCHW, NHWC)]
    # A format that no tensor is in costs more in copies than it could save.
    known = problem.y | (problem.x or 0) | (problem.x_grad or 0)
    return [
        offer(problem, task, kernel)
        for task in tasks
        if task.format & known or not known
        for family in (sliding, rolling, lines, banded, general)
        for kernel in nsmallest(
            _RIVALS,
            {k.name: k for k in family.kernels(card, task)}.values(),
            attrgetter("microseconds", "name"),
        )
    ]
