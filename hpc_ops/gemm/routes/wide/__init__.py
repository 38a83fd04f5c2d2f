"""The Hopper kernels with an fp32 output: from fp32 factors, exactly or as TF32, or 16-bit ones."""

import heapq
from collections.abc import Iterator
from operator import itemgetter
from typing import NamedTuple

import torch

from hpc_ops.gemm.operands import repack_time, repacked
from hpc_ops.gemm.problem import Offer, Problem, Product, Size
from hpc_ops.gemm.routes.dense.tilings import Tiling
from hpc_ops.gemm.routes.wide.costs import Model, epilogue_time
from hpc_ops.gemm.routes.wide.factors import Factor, Strides, describe_factor, strides_of
from hpc_ops.gemm.routes.wide.tilings import Method, shared_bytes, tilings
from hpc_ops.runtime.activations import ACTIVATIONS
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.library import launch
from hpc_ops.runtime.plans import Plan

_HALF_METHODS = {torch.bfloat16: Method.BF16, torch.float16: Method.FP16}
_MOST_OFFERS = 6
# A copy that only saves time is made for large products alone, and takes at most 512 MiB.
_LEAST_PRODUCTS_FOR_A_COPY = 2**28
_MOST_OPTIONAL_ELEMENTS = 2**27


class WideLaunch(NamedTuple):
    method: Method
    # The kernel computes a @ b.T. If swapped, `a` is the weight, and the result is transposed.
    swapped: bool
    size: Size
    a: Factor
    b: Factor
    residual_strides: Strides
    # Whether the residual has no such strides until it is made contiguous.
    copies_residual: bool
    tiling: Tiling

    def __str__(self) -> str:
        copied = self.a.copy is not None or self.b.copy is not None
        return str(self.tiling) + "/swapped" * self.swapped + "/copied" * copied

    def run(self, device: int, product: Product) -> None:
        out, kept, x, weight, bias, residual, alpha, beta, activation = product
        method, swapped, size, a, b, residual_strides, copies_residual, tiling = self
        left, right = (weight, x) if swapped else (x, weight)
        if a.copy or b.copy:
            left, right = repacked(device, (left, a.copy), (right, b.copy))
        if copies_residual and residual is not None:
            residual = residual.contiguous()
        launch(
            "wide_sm90",
            device,
            ((left, *a.strides), a.k_major, a.gathered),
            ((right, *b.strides), b.k_major, b.gathered),
            (
                out,
                kept,
                None if bias is None else bias.contiguous(),
                (residual, *residual_strides),
                alpha,
                beta,
                ACTIVATIONS[activation].code,
            ),
            out.new_empty(tiling.partial_sums) if tiling.split_patches else None,
            method,
            swapped,
            size,
            tiling,
        )


def offers(card: Card, problem: Problem) -> Iterator[Offer]:
    if not card.is_hopper or problem.out_dtype != torch.float32:
        return
    batch, m, n, _ = problem.size
    method = _method(problem)
    strides = strides_of(problem.residual, batch) if problem.residual else (0, 0, 0)
    residual = strides or (m * n, n, 1), strides is None
    epilogue, rivals = epilogue_time(problem), []
    for view in _views(method, problem):
        _, size, a, b = view
        model, copying = Model(method, *view, epilogue), repack_time(a.copy, b.copy)
        for tiling, patches in tilings(card, method, size, a.gathered or b.gathered):
            rivals.append((copying + model.time(tiling, patches), view, tiling))
    for time, view, tiling in heapq.nsmallest(_MOST_OFFERS, rivals, key=itemgetter(0)):
        config = WideLaunch(method, *view, *residual, tiling)
        workspace = method.itemsize * _copied_elements(config.a, config.b) + 4 * tiling.partial_sums
        shared = shared_bytes(method, tiling.tile_m, tiling.tile_n, tiling.stages)
        yield Offer(time, Plan("wgmma", f"modelled at {time:.1f} us", config, workspace, shared))


def _views(method: Method, problem: Problem) -> Iterator[tuple[bool, Size, Factor, Factor]]:
    """Either factor as `a`, each as it is and, where that may pay, after a copy."""
    batch, m, n, k = problem.size
    x, weight = (
        (problem.x, (batch, m, k), method.itemsize),
        (problem.weight, (batch, n, k), method.itemsize),
    )
    as_is = describe_factor(*x), describe_factor(*weight)
    may_copy = method.itemsize == 4 and batch * m * n * k >= _LEAST_PRODUCTS_FOR_A_COPY
    for swapped, size, left, right in (
        (False, problem.size, x, weight),
        (True, Size(batch, n, m, k), weight, x),
    ):
        a, b = as_is[::-1] if swapped else as_is
        yield swapped, size, a, b
        # TF32's products are too short to hide the transposition of `b` in shared memory.
        transposes = method == Method.TF32 and not b.k_major
        if may_copy and (a.gathered or b.gathered or transposes) and not (a.copy or b.copy):
            a = describe_factor(*left, gathers=False)
            b = describe_factor(*right, gathers=False, transposable=not transposes)
            if _copied_elements(a, b) <= _MOST_OPTIONAL_ELEMENTS:
                yield swapped, size, a, b


def _copied_elements(*factors: Factor) -> int:
    return sum(factor.copy.copied_elements for factor in factors if factor.copy)


def _method(problem: Problem) -> Method:
    if problem.dtype != torch.float32:
        return _HALF_METHODS[problem.dtype]
    # cuBLAS keeps full precision where a side is 1, whatever torch allows.
    return Method.TF32 if problem.tf32 and min(problem.size[1:]) > 1 else Method.SPLIT
