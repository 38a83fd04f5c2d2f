"""Compiles the peers in parallel, so that the serial timing finds them in the on-disk caches."""

import multiprocessing
import os
import sys
from collections.abc import Collection
from concurrent.futures import ProcessPoolExecutor, as_completed

import torch

from benchmarks.runner.case import Case, cases_of
from benchmarks.runner.steps import interface_step, make_args, peer_steps

Selection = list[tuple[str, Case, bool]]  # family, case, untuned


def warm_up(
    selection: Selection, device: torch.device, peers: Collection[str] | None, workers: int
) -> None:
    """Runs each peer that may compile once. Failures are left for the timing stage to report."""
    jobs = [
        (family, case.name, untuned)
        for family, case, untuned in selection
        if _compiles(case, peers)
    ]
    workers = min(workers, len(jobs))
    if workers < 2:
        return
    # Otherwise Inductor starts a pool of its own in each worker, and one here with nothing to do.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        futures = {pool.submit(_run_peers, *job, device, peers): job for job in jobs}
        torch.compiler.reset()  # imports Dynamo, which takes seconds, while there is time to spare
        for done, future in enumerate(as_completed(futures), 1):
            outcome = "failed to compile" if future.exception() else "compiled"
            print(f"[{done}/{len(jobs)}] {outcome}: {futures[future][1]}", file=sys.stderr)


def _compiles(case: Case, peers: Collection[str] | None) -> bool:
    names = {"compile", *case.peers} if case.clock == "device" else set()
    return case.interface == "compile" or any(peers is None or name in peers for name in names)


def _run_peers(
    family: str, name: str, untuned: bool, device: torch.device, peers: Collection[str] | None
) -> None:
    from torch._inductor import config

    # Workers disturb each other's timings, so Inductor must not keep the configuration it picks.
    config.autotune_local_cache = False
    case = next(case for case in cases_of(family, untuned) if case.name == name)
    args = make_args(case, device)
    with case.context():
        for step in peer_steps(case, peers).values():
            step(*args)
        if case.interface == "compile":
            interface_step(case, case.ours)(*args)
    del args
    torch.cuda.empty_cache()  # the workers share one card
