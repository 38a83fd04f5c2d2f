"""Matrix products that store the scores, with csrc/attention/wide/stored.h between them.

A group's heads become the rows of one matrix, and the products have tiles for any shape and can
split a long sum. So this serves calls with very few keys, or too few queries to fill the card.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpc_ops.attention.costs import Offer
from hpc_ops.attention.problem import BackwardCall, Call, Heads, Problem, Size
from hpc_ops.gemm.planning import ranked_offers
from hpc_ops.gemm.problem import Placement, Product
from hpc_ops.runtime.cards import Card
from hpc_ops.runtime.layout import ceil_div, next_power_of_two, round_up
from hpc_ops.runtime.library import launch
from hpc_ops.runtime.plans import Plan

_REASON = "the fused kernels would leave their tiles or the card nearly empty"
# Memory stays linear in the length: beyond the first, scores take no more room than q and k.
_FEW_SCORES, _MOST_SCORES = 2**23, 2**30
_KEYS_PER_THREAD, _MOST_THREADS = 4, 1024


class Costs(NamedTuple):
    """Of a pass, in microseconds on an H100."""

    products: int
    # Besides the products. It includes a margin, since these launches cost the host far more.
    fixed: float
    scores_per_us: float


_FORWARD_COSTS, _BACKWARD_COSTS = Costs(2, 10, 1.5e5), Costs(5, 14, 0.9e5)
# No product is faster.
_LAUNCH_US, _VALUES_PER_US, _MULTIPLICATIONS_PER_US = 3, 7.5e5, 7e7


class Rows(NamedTuple):
    """Fills a `StoredRows`."""

    threads: int
    pitch: int


class Multiplier(NamedTuple):
    """Computes left @ right.mT by a plan of hpc_ops.gemm, from factors as they were planned."""

    config: Any

    def __call__(self, device: int, left: Tensor, right: Tensor) -> Tensor:
        out = left.new_empty(*left.shape[:2], right.shape[1])
        self.config.run(device, Product(out, None, left, right, None, None, 1.0, 0.0, None))
        return out

    def into(self, device: int, heads: Heads, left: Tensor, right: Tensor, scale: float) -> None:
        target = heads[0]
        dense = target if target.is_contiguous() else target.new_empty(target.shape)
        out = dense.view(*left.shape[:2], -1)
        self.config.run(device, Product(out, None, left, right, None, None, scale, 0.0, None))
        if dense is not target:
            target.copy_(dense)


class Side(NamedTuple):
    """The products at one depth: that of q and k, or that of v."""

    to_scores: Multiplier
    over_keys: Multiplier
    over_queries: Multiplier


class ForwardLaunch(NamedTuple):
    rows: Rows
    to_scores: Multiplier
    over_keys: Multiplier

    def __str__(self) -> str:
        return f"threads{self.rows.threads}"

    def run(self, device: int, call: Call) -> None:
        q, k, v = (_matrices(heads, call.size) for heads in call[:3])
        products = self.to_scores(device, q, k)
        weights = _padded_like(products, self.rows)
        launch("attention_stored_weights", device, call, self.rows, products, weights)
        self.over_keys.into(device, call.out, weights, v.mT, 1.0)


class BackwardLaunch(NamedTuple):
    rows: Rows
    keys: Side
    values: Side

    def __str__(self) -> str:
        return f"threads{self.rows.threads}"

    def run(self, device: int, call: BackwardCall) -> None:
        size, scale = call.forward.size, call.forward.scoring[0]
        q, k, v, grad = (_matrices(heads, size) for heads in (*call.forward[:3], call.grad))
        products = self.keys.to_scores(device, q, k), self.values.to_scores(device, grad, v)
        weights, slopes = (_padded_like(product, self.rows) for product in products)
        launch("attention_stored_slopes", device, call, self.rows, *products, weights, slopes)
        self.values.over_queries.into(device, call.v_grad, weights.mT, grad.mT, 1.0)
        self.keys.over_keys.into(device, call.q_grad, slopes, k.mT, scale)
        self.keys.over_queries.into(device, call.k_grad, slopes.mT, q.mT, scale)
        if (sums := call.mask_grad[0]) is not None:
            sums.copy_(slopes.view(size.batch, size.heads, -1, size.keys).sum_to_size(sums.shape))


def _matrices(heads: Heads, size: Size) -> Tensor:
    tensor = heads[0]
    return tensor.contiguous().view(size.batch * size.kv_heads, -1, tensor.shape[3])


def _padded_like(products: Tensor, rows: Rows) -> Tensor:
    batch, height, _ = products.shape
    return products.new_empty(batch, height, rows.pitch)[..., : products.shape[2]]


def forward_offers(card: Card, problem: Problem, rival: float) -> Iterator[Offer]:
    """Plans the products, which is slow, only if they might beat the `rival`'s microseconds."""
    if _may_pay(problem, _FORWARD_COSTS, rival):
        size = problem.size
        factors = _factors(size, size.depth)[0], _factors(size, size.value_depth)[1]
        times, multipliers = zip(*(_planned(card, *pair) for pair in factors), strict=True)
        config = ForwardLaunch(_rows(size), *multipliers)
        yield Offer(sum(times) + _row_time(size, _FORWARD_COSTS), Plan("stored", _REASON, config))


def backward_offers(card: Card, problem: Problem, rival: float) -> Iterator[Offer]:
    if _may_pay(problem, _BACKWARD_COSTS, rival):
        size = problem.size
        planned = {
            depth: tuple(
                zip(*(_planned(card, *pair) for pair in _factors(size, depth)), strict=True)
            )
            for depth in {size.depth, size.value_depth}
        }
        (key_times, keys), (value_times, values) = planned[size.depth], planned[size.value_depth]
        time = sum(key_times) + value_times[0] + value_times[2] + _row_time(size, _BACKWARD_COSTS)
        config = BackwardLaunch(_rows(size), Side(*keys), Side(*values))
        yield Offer(time, Plan("stored", _REASON, config))


def _may_pay(problem: Problem, costs: Costs, rival: float) -> bool:
    size, scores = problem.size, _scores(problem.size)
    depth = (size.depth + size.value_depth) / 2
    values = size.batch * (size.heads * size.queries + size.kv_heads * size.keys) * depth
    if problem.longest is not None or scores > min(max(_FEW_SCORES, values), _MOST_SCORES):
        return False
    work = max((values + scores) / _VALUES_PER_US, scores * depth / _MULTIPLICATIONS_PER_US)
    return costs.products * (_LAUNCH_US + work) + _row_time(size, costs) < rival


def _scores(size: Size) -> int:
    return size.batch * size.heads * size.queries * size.keys


def _row_time(size: Size, costs: Costs) -> float:
    return costs.fixed + _scores(size) / costs.scores_per_us


def _rows(size: Size) -> Rows:
    threads = min(next_power_of_two(ceil_div(size.keys, _KEYS_PER_THREAD)), _MOST_THREADS)
    return Rows(threads, round_up(size.keys, 4))


def _factors(size: Size, depth: int) -> list[tuple[Placement, Placement]]:
    """In the order of a `Side`."""
    batch, rows = size.batch * size.kv_heads, size.heads // size.kv_heads * size.queries

    def placed(height: int, width: int, pitch: int) -> tuple[Placement, Placement]:
        """As it lies, and transposed."""
        plain = (batch, height, width), (height * pitch, pitch, 1), True
        return plain, ((batch, width, height), (height * pitch, 1, pitch), True)

    queries, keys = placed(rows, depth, depth), placed(size.keys, depth, depth)
    weights = placed(rows, size.keys, _rows(size).pitch)
    return [(queries[0], keys[0]), (weights[0], keys[1]), (weights[1], queries[1])]


def _planned(card: Card, left: Placement, right: Placement) -> tuple[float, Multiplier]:
    """Never cuBLAS, whose precision would follow torch's switch for TF32."""
    dtypes = torch.float32, torch.float32
    offers = ranked_offers(card, left, right, None, *dtypes, False, False, False)
    time, plan = next(each for each in offers if not (each.plan.vendor or each.plan.on_request))
    return time, Multiplier(plan.config)
