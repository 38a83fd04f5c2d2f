"""`narrow`: stems, patch embeddings and narrow groups."""

from collections.abc import Iterator
from operator import attrgetter

from hpc_ops.conv import staging
from hpc_ops.conv.formats import NCHW, NHWC
from hpc_ops.conv.problem import GRADIENTS, Offer, Problem
from hpc_ops.conv.routes.narrow import groups, patches, stems
from hpc_ops.conv.routes.narrow.passes import bound
from hpc_ops.conv.routes.narrow.tiling import Choice, Setting
from hpc_ops.runtime.cards import Card

_MOST_TILINGS = 2


def offers(card: Card, problem: Problem) -> Iterator[Offer]:
    g = problem.geometry
    if problem.kind == GRADIENTS:
        return
    yield from patches.offers(card, problem)
    if problem.precision != "half" or max(g.x_elements, g.y_elements) >= 2**31 * g.batch:
        return
    for setting in settings(card, problem):
        for choice in sorted(choices(setting), key=attrgetter("microseconds"))[:_MOST_TILINGS]:
            yield offer(setting, choice)


def settings(card: Card, problem: Problem) -> Iterator[Setting]:
    """With the images as they are. Narrow groups may also gain from copies to NHWC."""
    g = problem.geometry
    x = problem.x_grad if problem.x is None else problem.x
    own = Setting(card, problem, x == NCHW, problem.y == NCHW)
    if stems.takes(g):
        yield own
    elif groups.takes(g):
        yield from dict.fromkeys((own, Setting(card, problem, False, False)))


def choices(setting: Setting) -> Iterator[Choice]:
    family = stems if setting.problem.geometry.groups == 1 else groups
    return family.CHOICES[setting.problem.kind](setting)


def offer(setting: Setting, choice: Choice) -> Offer:
    config, sums = bound(setting, choice)
    return staging.offer(
        setting.problem,
        "narrow",
        config,
        choice.microseconds + (sums.microseconds if sums else 0),
        x=NCHW if setting.x_is_planar else NHWC,
        y=NCHW if setting.y_is_planar else NHWC,
        sums_bias=True,
        workspace_bytes=sums.workspace_bytes if sums else 0,
        shared_bytes=choice.tiling.shared_bytes,
    )
