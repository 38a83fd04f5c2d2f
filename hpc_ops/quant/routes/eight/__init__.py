"""Products of two 8-bit factors."""

from collections.abc import Iterator
from heapq import nsmallest
from operator import attrgetter

from hpc_ops.quant.problem import Offer, Problem
from hpc_ops.quant.routes.eight import few_rows, portable, tiles, vendor
from hpc_ops.quant.routes.eight.factors import Factors, Kernel, factors_of
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.plans import Plan

# Lets FP8 tensor cores keep a whole sum, in about 13 bits, where that is faster.
FAST = "fp8_fast"
ALGORITHMS = (portable.ALGORITHM, few_rows.ALGORITHM, tiles.ALGORITHM, vendor.ALGORITHM, FAST)

_OFFERED = 6


def offers(card: Card, problem: Problem) -> Iterator[Offer]:
    factors = factors_of(problem)
    if factors is None:
        return
    modules = (tiles, few_rows, portable) if card.is_hopper else (portable,)
    accurate: list[Kernel] = []
    for module in modules:
        kernels = _fastest(module.kernels(card, factors))
        accurate += kernels
        yield from (_offer(module.ALGORITHM, factors, kernel) for kernel in kernels)
    if accurate and not factors.is_integer:
        yield from vendor.offers(card, factors)
        rough = [] if factors.is_stepwise else tiles.kernels(card, factors, is_fast=True)
        yield from (_offer(FAST, factors, kernel) for kernel in _fastest([*rough, *accurate]))


def _fastest(kernels: list[Kernel]) -> list[Kernel]:
    return nsmallest(_OFFERED, kernels, key=attrgetter("microseconds"))


def _offer(algorithm: str, factors: Factors, kernel: Kernel) -> Offer:
    preparing, workspace = factors.preparation(kernel)
    microseconds = preparing + kernel.microseconds
    reason = f"modelled at {microseconds:.1f} us" + ", with a repacking" * bool(factors.copies)
    sizes = workspace, kernel.shared_bytes
    launch = factors.launch(kernel)
    return Offer(
        microseconds, Plan(algorithm, reason, launch, *sizes, on_request=algorithm == FAST)
    )
