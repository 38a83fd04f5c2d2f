"""The Hopper kernels with an fp32 output: from fp32 factors, exactly or as TF32, or 16-bit ones."""

import heapq
from collections.abc import Iterator
from operator import itemgetter
from typing import NamedTuple

import torch

from hpc_ops.gemm.operands import repack_time, repacked
from hpc_ops.gemm.problem import Offer, Problem, Product, Size
from hpc_ops.gemm.routes.dense.tilings import Tiling
from hpc_ops.gemm.routes.wide.costs import Model
from hpc_ops.gemm.routes.wide.factors import Factor, Strides, describe_factor, strides_of
from hpc_ops.gemm.routes.wide.tilings import Method, shared_bytes, tilings
from hpc_ops.runtime.activations import ACTIVATIONS
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.library import launch
from hpc_ops.runtime.plans import Plan

_HALF_METHODS = {torch.bfloat16: Method.BF16, torch.float16: Method.FP16}
_MOST_OFFERS = 6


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
        return f"{self.tiling}/swapped" if self.swapped else str(self.tiling)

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
    batch, m, n, k = problem.size
    method = _method(problem)
    x = describe_factor(problem.x, (batch, m, k), method.itemsize)
    weight = describe_factor(problem.weight, (batch, n, k), method.itemsize)
    strides = strides_of(problem.residual, batch) if problem.residual else (0, 0, 0)
    residual = strides or (m * n, n, 1), strides is None
    copied = sum(factor.copy.copied_elements for factor in (x, weight) if factor.copy)
    copying = repack_time(x.copy, weight.copy)
    rivals = []
    for view in (False, problem.size, x, weight), (True, Size(batch, n, m, k), weight, x):
        model = Model(method, *view)
        for tiling, patches in tilings(card, method, view[1], x.gathered or weight.gathered):
            rivals.append((copying + model.time(tiling, patches), view, tiling))
    for time, view, tiling in heapq.nsmallest(_MOST_OFFERS, rivals, key=itemgetter(0)):
        config = WideLaunch(method, *view, *residual, tiling)
        workspace = method.itemsize * copied + 4 * tiling.partial_sums
        shared = shared_bytes(method, tiling.tile_m, tiling.tile_n, tiling.stages)
        yield Offer(time, Plan("wgmma", f"modelled at {time:.1f} us", config, workspace, shared))


def _method(problem: Problem) -> Method:
    if problem.dtype != torch.float32:
        return _HALF_METHODS[problem.dtype]
    # cuBLAS keeps full precision where a side is 1, whatever torch allows.
    return Method.TF32 if problem.tf32 and min(problem.size[1:]) > 1 else Method.SPLIT
