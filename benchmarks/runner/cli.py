"""Checks and times hpc_ops against its peers."""

import argparse
import importlib.metadata
import os
import platform
import re
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

import hpc_ops
from benchmarks.runner import report, results
from benchmarks.runner.case import cases_of, families
from benchmarks.runner.run import Options, run_case
from benchmarks.runner.warmup import Selection, warm_up
from hpc_ops.profiling import Peaks, measure_peaks

PAGE = Path(__file__).parents[2] / "docs" / "benchmarks.md"


def main(argv: list[str] | None = None) -> int:
    """Returns 1 if a case of ours failed or was wrong; a short target is no failure."""
    parser = _parser()
    args = parser.parse_args(argv)
    device = torch.device(args.device)
    try:
        if args.docs:
            report.write_docs(PAGE, args.docs)
            return 0
        selection = _select(args, device)
        if min(args.samples, args.sample_ms) <= 0:
            raise ValueError(
                f"--samples, --sample-ms: expected over 0, got {args.samples}, {args.sample_ms}"
            )
        given = Peaks(*args.peaks) if args.peaks else None
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if args.list:
        print("\n".join(f"{family}: {case.name}" for family, case, _ in selection))
        return 0
    if device.type != "cuda":
        print("On the CPU hpc_ops runs stock torch: these are not its kernels.", file=sys.stderr)

    warm_up(selection, device, args.peers, args.workers)
    options = Options(
        device, given or measure_peaks(device), args.peers, args.samples, args.sample_ms
    )
    setup = _setup(options, "given" if given else "measured")
    rows = []
    for number, (family, case, untuned) in enumerate(selection, 1):
        print(f"[{number}/{len(selection)}] {case.name}: ", end="", file=sys.stderr, flush=True)
        rows.append(run_case(family, case, untuned, options))
        _, *figures = report.cells(rows[-1]).values()
        print(" | ".join(filter(None, figures)), file=sys.stderr)
        if args.json:
            results.save(args.json, setup, rows)

    for family in dict.fromkeys(row.family for row in rows):
        print(f"\n{report.table(row for row in rows if row.family == family)}")
    targets = [row.met for row in rows if row.target]
    failures = sum(row.error is not None for row in rows)
    print(f"\n{report.describe(setup)}")
    print(f"{sum(targets)} of {len(targets)} targets met; {failures} of {len(rows)} cases failed.")
    return 1 if failures else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add, gpu = parser.add_argument, torch.cuda.is_available()
    add("family", nargs="*", help=f"any of {', '.join(families())}; all by default")
    add("-k", "--filter", default="", help="cases whose name has this substring or regex")
    add("--untuned", action="store_true", help="the untuned rows instead of the main ones")
    add("--all", action="store_true", help="the untuned rows too")
    add("--peers", type=lambda text: text.split(","), help="comma-separated; eager always runs")
    add("--list", action="store_true", help="name the selected cases and stop")
    add("--json", type=Path, help="write the results here, after each case")
    add("--docs", type=Path, nargs="+", metavar="JSON", help="regenerate the docs' tables and stop")
    add("--peaks", type=float, nargs=2, metavar=("TFLOPS", "GBPS"), help="measured by default")
    add("--samples", type=int, default=7, help="batches timed for each rival")
    add("--sample-ms", type=float, default=3.0, help="the duration of a batch")
    add("--workers", type=int, default=min(os.cpu_count() or 1, 16), help="compiling processes")
    add("--device", choices=["cuda", "cpu"] if gpu else ["cpu"], default="cuda" if gpu else "cpu")
    return parser


def _select(args: argparse.Namespace, device: torch.device) -> Selection:
    if unknown := sorted(set(args.family) - set(families())):
        raise ValueError(f"family: expected any of {families()}, got {unknown}")
    declared = [
        (family, case, untuned)
        for family in args.family or families()
        for untuned in ([False, True] if args.all else [args.untuned])
        for case in cases_of(family, untuned)
        if case.interface != "graph" or device.type == "cuda"
    ]
    known = {"eager", "compile", "liger"}.union(*(case.peers for _, case, _ in declared))
    if unknown := sorted(set(args.peers or ()) - known):
        raise ValueError(f"--peers: expected any of {sorted(known)}, got {unknown}")
    selection = [entry for entry in declared if _matches(args.filter, entry[1].name)]
    if not selection:
        raise ValueError(
            f"--filter: expected a match among the cases, got none for {args.filter!r}"
        )
    return selection


def _matches(pattern: str, name: str) -> bool:
    # Names have "+" in them, so a pattern counts as plain text too.
    with suppress(re.error):
        if re.search(pattern, name):
            return True
    return pattern in name


def _setup(options: Options, peaks_source: str) -> dict[str, Any]:
    on_gpu = options.device.type == "cuda"
    versions = {"hpc_ops": hpc_ops.__version__, "torch": str(torch.__version__)}
    for package in ("triton", "liger-kernel"):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {
        "card": torch.cuda.get_device_name() if on_gpu else f"{platform.machine()} CPU",
        "versions": versions,
        "method": "CUDA events, host ahead, inputs rotated past L2" if on_gpu else "wall clock",
        "samples": options.samples,
        "sample_ms": options.sample_ms,
        "peaks": asdict(options.peaks) | {"source": peaks_source},
    }
