"""Rows as Markdown tables, for the terminal and for the docs."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks.runner.results import DEFAULT, OURS, Row, load

BEGIN, END = "<!-- results:begin -->", "<!-- results:end -->"
_UNTUNED = ", untuned"


def cells(row: Row) -> dict[str, str]:
    """One row's text by column; empty where there is nothing to say."""
    # Host rows are about overhead, which reads better as a cost than as a speed-up below one.
    host = row.clock == "host"
    ratio = target = rate = share = ""
    if row.ratio:
        ratio = f"{1 / row.ratio:.2f}x cost" if host else f"{row.ratio:.2f}x"
    if row.target:
        target = f"at most {1 / row.target:.3g}x" if host else f"{row.target:g}x"
        target += " met" if row.met else " short" if row.ratio else ""
    if line := row.roofline:
        compute = line["bound"] == "compute"
        rate = f"{line['tflops']:.0f} TFLOP/s" if compute else f"{line['gbps']:.0f} GB/s"
        share = f"{line['share']:.0%}"
    own = {name: f"{us:.1f}" for name, us in row.times_us.items()}
    peers = sorted(row.peers_us, key=row.peers_us.__getitem__)
    return {
        "Case": row.name,
        "Ours, us": own.get(OURS, ""),
        "Default route, us": own.get(DEFAULT, ""),
        "Peers, us": ", ".join(f"{name} {own[name]}" for name in peers),
        "Ratio": ratio,
        "Target": target,
        "Rate": rate,
        "Of floor": share,
        "Notes": "; ".join([f"FAILED {row.error}"] if row.error else row.notes).replace("|", "/"),
    }


def table(rows: Iterable[Row]) -> str:
    """The columns that any of the rows fills."""
    body = [cells(row) for row in rows]
    columns = [name for name in body[0] if any(line[name] for line in body)]
    widths = [max(len(name), *(len(line[name]) for line in body)) for name in columns]
    lines = [columns, ["-" * width for width in widths]]
    lines += [[line[name] for name in columns] for line in body]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def describe(setup: dict[str, Any]) -> str:
    """The card, the versions and the method in a sentence or two."""
    versions = ", ".join(f"{name} {version}" for name, version in setup["versions"].items())
    peaks = setup["peaks"]
    return (
        f"{setup['card']}; {versions}. Median of {setup['samples']} samples of "
        f"{setup['sample_ms']:g} ms. Floors from {peaks['source']} peaks of "
        f"{peaks['tflops']:.4g} TFLOP/s and {peaks['gbps']:.0f} GB/s."
    )


def write_docs(page: Path, results: Iterable[Path]) -> None:
    """Replaces the tables that these results have rows for. For a case, the later file wins."""
    tables: dict[tuple[str, bool, str], dict[str, tuple[str, Row]]] = defaultdict(dict)
    for path in results:
        setup, rows = load(path)
        for row in rows:
            tables[setup["card"], row.untuned, row.family][row.name] = (describe(setup), row)

    head, _, rest = page.read_text().partition(BEGIN)
    body, found, tail = rest.partition(END)
    if not found:
        raise ValueError(f"{page}: expected the markers {BEGIN} and {END}, got a page without them")
    sections = dict(re.findall(r"^### (.*?)\n\n(.*?)\s*(?=^### |\Z)", body, re.S | re.M))
    for (card, untuned, family), entries in tables.items():
        parts = [f"`python -m benchmarks {family}{' --untuned' if untuned else ''}`"]
        parts += dict.fromkeys(description for description, _ in entries.values())
        parts.append(table(row for _, row in entries.values()))
        sections[f"{family}{_UNTUNED if untuned else ''} ({card})"] = "\n\n".join(parts)
    titles = sorted(sections, key=lambda title: (_UNTUNED in title, title))
    shown = [f"### {title}\n\n{sections[title]}" for title in titles]
    page.write_text(head + "\n\n".join([BEGIN, *shown, END]) + tail)
