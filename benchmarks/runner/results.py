"""The results of a run, and their JSON file."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

OURS = "ours"
DEFAULT = "default"  # ours without strict, where that takes another route


@dataclass
class Row:
    """What was measured for one case."""

    family: str
    name: str
    untuned: bool
    clock: str
    target: float | None
    times_us: dict[str, float] = field(default_factory=dict)
    measurements: dict[str, dict[str, Any]] = field(default_factory=dict)
    roofline: dict[str, Any] | None = None
    routes: dict[str, list[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    error: str | None = None

    @property
    def own_us(self) -> float | None:
        """The strict time, or the default route's where there is no kernel of ours."""
        return self.times_us.get(OURS, self.times_us.get(DEFAULT))

    @property
    def peers_us(self) -> dict[str, float]:
        return {name: us for name, us in self.times_us.items() if name not in (OURS, DEFAULT)}

    @property
    def ratio(self) -> float | None:
        """The best peer's time over ours."""
        return min(self.peers_us.values()) / self.own_us if self.peers_us and self.own_us else None

    @property
    def met(self) -> bool:
        if self.target is None or self.ratio is None:
            return False
        # Two kernels at the same ceiling differ by noise.
        return self.ratio >= (0.98 if self.target == 1 else self.target)


def save(path: Path, setup: dict[str, Any], rows: list[Row]) -> None:
    """Replaces the file in one step, so that a killed run leaves it whole."""
    records = [asdict(row) | {"ratio": row.ratio, "met": row.met} for row in rows]
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".tmp")
    draft.write_text(json.dumps({"setup": setup, "rows": records}, indent=1) + "\n")
    draft.replace(path)


def load(path: Path) -> tuple[dict[str, Any], list[Row]]:
    """The inverse of `save`."""
    try:
        data = json.loads(path.read_text())
        records = [{key: row[key] for key in Row.__dataclass_fields__} for row in data["rows"]]
        return data["setup"], [Row(**record) for record in records]
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise ValueError(f"{path}: expected a file written by --json, got {error!r}") from error
