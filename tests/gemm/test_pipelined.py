"""Every tile and every kind of split of the mma.sync kernel, at every address and stride."""

import math
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hpc_ops
from hpc_ops.gemm.operands import placement
from hpc_ops.gemm.problem import Problem, Product, Size
from hpc_ops.gemm.routes import pipelined
from hpc_ops.runtime import cards
from hpc_ops.runtime.activations import ACTIVATIONS
from tests.contract.planning import CARDS, H100

# The factors' dtype, and whether they may be rounded to TF32.
KINDS = (
    (torch.bfloat16, False),
    (torch.float16, False),
    (torch.float32, False),
    (torch.float32, True),
)
SIDES = st.one_of(st.integers(1, 600), st.integers(1, 70_000))
GUARD = 32


def problem_of(x, weight, residual=None, out_dtype=None, tf32=False):
    size = Size(*x.shape[:2], *weight.shape[1:])
    places = placement(x), placement(weight), None if residual is None else placement(residual)
    return Problem(size, *places, x.dtype, out_dtype or x.dtype, tf32, False, False)


@settings(max_examples=100)
@given(st.sampled_from(CARDS), st.sampled_from(KINDS), st.sampled_from([1, 7]), SIDES, SIDES, SIDES)
def test_every_offer_meets_the_kernels_terms(card, kind, batch, m, n, k):
    x, weight = (torch.empty(batch, rows, k, dtype=kind[0], device="meta") for rows in (m, n))
    plans = [offer.plan for offer in pipelined.offers(card, problem_of(x, weight, tf32=kind[1]))]
    assert len({plan.name for plan in plans}) == len(plans) > 0
    for plan in plans:
        tile, (_, cluster, parts, depth) = plan.config.tile, plan.config.split
        assert plan.shared_bytes <= card.shared_bytes
        assert cluster in card.cluster_sizes and (cluster == 1 or not tile.is_large)
        assert cluster * (parts - 1) * depth < k <= cluster * parts * depth
        assert depth % tile.depth == 0 and plan.config.partial_sums <= 2**24
        for operand in plan.config.x, plan.config.weight:
            assert tile.any_alignment or operand.layout.stride * x.itemsize % 16 == 0


@pytest.mark.parametrize("size", [(7, 9, 5), (33, 65, 127), (301, 17, 1001)])
def test_a_small_unaligned_product_is_one_launch_with_no_copy(size):
    m, n, k = size
    x, weight = (torch.empty(1, rows, k, dtype=torch.bfloat16, device="meta") for rows in (m, n))
    best = min(pipelined.offers(H100, problem_of(x, weight)), key=lambda offer: offer.microseconds)
    assert best.plan.workspace_bytes == 0


def amid_nan(draw, shape, dtype, aligned=False):
    """Small whole numbers, whose sums are exact in any order, with NaN in every gap."""
    batch, *sides = shape
    row_major = draw.random() < 0.5
    lines, length = sides if row_major else sides[::-1]
    stride = -(-length // 8) * 8 if aligned else length + draw.choice([0, 0, 1, 5])
    memory = torch.full((batch * lines * stride + 32,), math.nan, dtype=dtype, device="cuda")
    first = 8 if aligned else draw.randrange(8, 16)
    view = memory.as_strided((batch, lines, length), (lines * stride, stride, 1), first)
    view.random_(-3, 4)
    return view if row_major else view.mT


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tf32"), KINDS)
def test_every_tile_and_split_is_exact_and_stays_inside(dtype, tf32, monkeypatch):
    monkeypatch.setattr(pipelined, "_MOST_OFFERS", None)
    draw, device, seen = random.Random(0), torch.cuda.current_device(), set()
    torch.manual_seed(0)
    for trial in range(40):
        m, n, k = (round(limit ** draw.random()) for limit in (300, 300, 6000))
        batch, out_dtype = draw.choice([1, 1, 3]), draw.choice([dtype, dtype, torch.float32])
        x, weight = (amid_nan(draw, (batch, rows, k), dtype, trial % 3 == 0) for rows in (m, n))
        bias = amid_nan(draw, (1, 1, n), out_dtype)[0, 0] if draw.random() < 0.5 else None
        residual = amid_nan(draw, (batch, m, n), out_dtype) if draw.random() < 0.4 else None
        activation = draw.choice([None, None, "relu"])

        total = 0.5 * x.double() @ weight.double().mT
        total += (0 if bias is None else bias) + (0 if residual is None else 2 * residual)
        expected = torch.full((2, -(-total.numel() // 8) * 8 + 2 * GUARD), 7.0, device="cuda")
        expected = expected.to(out_dtype)
        inside = slice(GUARD, GUARD + total.numel())
        expected[0, inside] = ACTIVATIONS[activation].stock(total).flatten()
        if activation:
            expected[1, inside] = total.flatten()

        problem = problem_of(x, weight, residual, out_dtype, tf32)
        for _, plan in pipelined.offers(cards.card(device), problem):
            memory = torch.full_like(expected, 7)
            out, kept = (row[inside].view(total.shape) for row in memory)
            rest = x, weight, bias, residual, 0.5, 2.0, activation
            plan.config.run(device, Product(out, kept if activation else None, *rest))
            assert torch.equal(memory, expected), f"{plan.name} for {problem}"
            seen.add(plan.config.tile)
    assert seen == set(pipelined.FLOAT_TILES if dtype == torch.float32 else pipelined.HALF_TILES)


@pytest.mark.gpu
@pytest.mark.parametrize("transposed", [False, True])
def test_an_odd_stride_may_reach_past_32_bit_offsets(transposed):
    stride = 2**30 + 1
    memory = torch.empty(2 * stride + 40, dtype=torch.bfloat16, device="cuda")
    x = memory.as_strided((3, 37), (stride, 1), 1).random_(-3, 4)
    x = x.mT if transposed else x
    weight = x.new_empty(5, x.shape[1]).random_(-3, 4)
    out = hpc_ops.linear(x, weight, algorithm="pipelined")
    assert torch.equal(out.double(), x.double() @ weight.double().mT)
