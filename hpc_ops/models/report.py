"""What `convert` did to each module, and how that is printed."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

_NAMES_SHOWN = 3


class Outcome(NamedTuple):
    # As in `named_modules()`: the model itself is "".
    name: str
    class_name: str
    replaced: bool
    # Why it was not replaced or, if it was, when its work still does not reach the kernels.
    note: str | None


@dataclass(frozen=True, repr=False)
class ConversionReport:
    """The outcome for each module that computes something. Plain containers are left out."""

    outcomes: tuple[Outcome, ...]

    @property
    def replaced(self) -> list[str]:
        """The names of the modules whose class was changed."""
        return [outcome.name for outcome in self.outcomes if outcome.replaced]

    @property
    def caveats(self) -> dict[str, str]:
        """The replaced modules that do not always run on the kernels, and why."""
        return {o.name: o.note for o in self.outcomes if o.replaced and o.note}

    @property
    def skipped(self) -> dict[str, str]:
        """The modules that were left as they were, and why."""
        return {o.name: o.note for o in self.outcomes if not o.replaced and o.note}

    def __repr__(self) -> str:
        return f"<ConversionReport: {len(self.replaced)} replaced, {len(self.skipped)} skipped>"

    def __str__(self) -> str:
        sections = {
            "Replaced": [o for o in self.outcomes if o.replaced and not o.note],
            "Replaced, but not always on hpc_ops's kernels": [
                o for o in self.outcomes if o.replaced and o.note
            ],
            "Not replaced": [o for o in self.outcomes if not o.replaced],
        }
        lines = [f"hpc_ops.convert: replaced {len(self.replaced)} of {len(self.outcomes)} modules"]
        for title, outcomes in sections.items():
            if outcomes:
                lines += [f"{title}:", *_grouped_lines(outcomes)]
        return "\n".join(lines)


def _grouped_lines(outcomes: list[Outcome]) -> Iterator[str]:
    groups = defaultdict(list)
    for outcome in outcomes:
        groups[outcome.class_name, outcome.note].append(outcome.name)
    for (class_name, note), names in groups.items():
        yield f"{len(names):5} {class_name}: {_abridged(names)}"
        if note:
            yield f"        {note}"


def _abridged(names: list[str]) -> str:
    """A few of the names, with those that differ only in an index given once."""
    alike = defaultdict(list)
    for name in names:
        alike[re.sub(r"\b\d+\b", "*", name)].append(name.split("."))
    shown = [
        ".".join(part[0] if len(set(part)) == 1 else "*" for part in zip(*group, strict=True))
        or "(the model)"
        for group in alike.values()
    ]
    return ", ".join(shown[:_NAMES_SHOWN]) + (", ..." if len(shown) > _NAMES_SHOWN else "")
