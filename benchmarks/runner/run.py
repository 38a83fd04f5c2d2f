"""Checks one case, then times it against its peers."""

import traceback
from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

import hpc_ops
from benchmarks.runner.case import Args, Case, Function
from benchmarks.runner.results import DEFAULT, OURS, Row
from benchmarks.runner.steps import interface_step, make_args, peer_steps, plain_step
from hpc_ops.profiling import Peaks, bytes_in, compare, roofline
from hpc_ops.profiling.accuracy import assert_accurate, upcast
from hpc_ops.profiling.rotation import tensors_in

_SETTINGS = {
    OURS: partial(hpc_ops.settings, strict=True),
    DEFAULT: partial(hpc_ops.settings, strict=False),
}


@dataclass(frozen=True)
class Options:
    """How every case of a run is timed."""

    device: torch.device
    peaks: Peaks
    peers: Collection[str] | None
    samples: int
    sample_ms: float


def run_case(family: str, case: Case, untuned: bool, options: Options) -> Row:
    """Never raises: a failure goes into the row, so that the other cases still run."""
    row = Row(family, case.name, untuned, case.clock, case.target)
    try:
        with case.context():
            _fill(row, case, options)
    except Exception as error:
        traceback.print_exc()
        row.error = _summary(error)
    return row


def _fill(row: Row, case: Case, options: Options) -> None:
    args = make_args(case, options.device)
    peers = peer_steps(case, options.peers)
    _find_routes(row, case, args)
    steps = {name: interface_step(case, case.ours) for name in row.routes}
    contexts = {name: _SETTINGS[name] for name in steps}
    for name, step in steps.items():
        with contexts[name]():
            results = _results(step, args)
        _check(case, results, args, name)

    for name, step in peers.items():
        try:
            step(*args)
            steps[name] = step
        except Exception as error:
            row.notes.append(f"{name} failed: {_summary(error)}")

    on_device = case.clock == "device"
    measured = compare(
        steps,
        *args,
        samples=options.samples,
        sample_ms=options.sample_ms,
        wall=not on_device,
        copies=case.copies if on_device else 1,
        contexts=contexts,
    )
    for name, result in measured.items():
        row.times_us[name] = result.host_us if case.clock == "host" else result.time_us
        row.measurements[name] = asdict(result)
        if result.host_bound:
            row.notes.append(f"{name} includes host time")
    if on_device:
        nbytes = case.nbytes or _least_bytes(case, args, results)
        peaks = replace(options.peaks, tflops=options.peaks.tflops * case.peak_scale)
        own = measured[OURS if OURS in measured else DEFAULT]
        row.roofline = asdict(roofline(own, flops=case.flops, nbytes=nbytes, peaks=peaks))


def _find_routes(row: Row, case: Case, args: Args) -> None:
    """Records the strict route, and the default one if it differs."""
    for name, settings in _SETTINGS.items():
        try:
            with settings(), hpc_ops.explain() as calls:
                plain_step(case, case.ours)(*args)
        except hpc_ops.StrictError as error:
            if not row.untuned:
                raise
            row.notes.append(f"default route only: {_summary(error)}")
            continue
        route = [f"{call.op}: {call.algorithm}" for call in calls]
        if route not in row.routes.values():
            row.routes[name] = route


def _results(step: Function, args: Args) -> list[Tensor]:
    return [tensor.detach() for tensor in tensors_in(step(*args))]


def _check(case: Case, results: list[Tensor], args: Args, name: str) -> None:
    if case.check:
        case.check(results, args)
        return
    stock = plain_step(case, case.stock)
    assert_accurate(results, _results(stock, args), _results(stock, tree_map(upcast, args)), name)


def _least_bytes(case: Case, args: Args, results: list[Tensor]) -> int:
    # The backward pass reads the inputs a second time.
    return bytes_in((args, results, args[:-1] if case.backward else ()))


def _summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"
