"""The route for batches of small matrices, with every tile and share that it may choose."""

import math
import random

import pytest
import torch

import hpc_ops
from hpc_ops.gemm.planning import propose
from hpc_ops.gemm.routes import small
from hpc_ops.profiling.accuracy import assert_accurate
from tests.contract import FLOATS
from tests.contract.memory import LAYOUTS, constant, poisoned_allocations
from tests.contract.planning import CARDS, H100


def _side(draw):
    return draw.choice([draw.randint(1, 9), draw.randint(1, 70), 4 * draw.randint(1, 16)])


def _plans(card, batch, m, n, k, dtype):
    x, weight = ((batch, m, k), (m * k, k, 1), True), ((batch, n, k), (n * k, 1, n), True)
    return propose(card, x, weight, None, dtype, dtype, False, False, False)


@pytest.fixture
def many_offers(monkeypatch):
    monkeypatch.setattr(small, "_OFFERS", 100)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS)
def test_any_size_layout_and_epilogue_is_exact_on_whole_numbers(device, dtype, many_offers):
    draw = random.Random(str(dtype))

    def matrices(*shape, dtype=dtype):
        layout = draw.choice([*LAYOUTS, constant, *[torch.clone, LAYOUTS[0]] * 2])
        return layout(torch.randint(-3, 4, shape, device=device).to(dtype))

    tiles = set()
    for _ in range(40):
        batch, m, n, k = draw.choice([1, 7, 333, 2000]), _side(draw), _side(draw), _side(draw)
        wide = (torch.float32,) if dtype != torch.float32 and draw.random() < 0.3 else ()
        out_dtype = wide[0] if wide else dtype
        a, b = matrices(batch, m, k), matrices(batch, k, n)
        addend = matrices(*draw.choice([(batch, m, n), (batch, m, 1), (n,)]), dtype=out_dtype)
        scales = {"alpha": draw.choice([1, 0.5]), "beta": draw.choice([0, 1, 2])}
        expected = torch.baddbmm(addend.double(), a.double(), b.double(), **scales).to(out_dtype)
        plans = hpc_ops.candidates(hpc_ops.baddbmm, addend, a, b, *wide, **scales)
        plans = [plan for plan in plans if plan.algorithm == "small"]
        for plan in (*plans[:2], *draw.sample(plans, min(len(plans), 3))):
            with poisoned_allocations():
                out = hpc_ops.baddbmm(addend, a, b, *wide, **scales, algorithm=plan.name)
            assert torch.equal(out, expected), (plan.name, a.shape, a.stride(), b.shape, b.stride())
            tiles.add(plan.config.shares.tile)
    assert len(tiles) == (4 if dtype == torch.float32 else 5)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_stays_in_its_own_matrix(device, dtype):
    a, b = (torch.ones(5000, 19, 19, device=device, dtype=dtype) for _ in range(2))
    a[1::2], b[1::2] = math.nan, math.inf
    out = hpc_ops.bmm(a, b, algorithm="small")
    assert (out[::2] == 19).all() and out[1::2].isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "n"), [(1, 1), (16, 1), (1, 16), (12, 12)])
@pytest.mark.parametrize("make", [torch.randn, torch.rand])
def test_the_deepest_fp32_sum_is_as_accurate_as_stock(device, m, n, make):
    a, b = make(3000, m, 128, device=device), make(3000, 128, n, device=device)
    assert_accurate(hpc_ops.bmm(a, b, algorithm="small"), a @ b, a.double() @ b.double())


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements(device):
    a = torch.ones(2**25 + 3, 8, 8, device=device, dtype=torch.bfloat16)
    b = torch.ones(len(a), 8, 1, device=device, dtype=torch.bfloat16)
    a[-1] = 2
    out = hpc_ops.bmm(a, b, algorithm="small")
    assert (out[-1] == 16).all() and out[:-1].min() == out[:-1].max() == 8


def test_shares_fit_each_card_and_cover_the_batch():
    draw = random.Random(0)
    for _ in range(60):
        size = (
            draw.choice([2, 100, 10**6]),
            *(draw.randint(1, 2 ** draw.randint(1, 7)) for _ in range(3)),
        )
        card, dtype = draw.choice(CARDS), draw.choice(FLOATS)
        plans = [plan for plan in _plans(card, *size, dtype) if plan.algorithm == "small"]
        assert plans and len({plan.name for plan in plans}) == len(plans), size
        for shares in (plan.config.shares for plan in plans):
            assert shares.shared_bytes <= card.shared_bytes
            assert shares.rows * shares.parts >= shares.m and 1 in (shares.matrices, shares.parts)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("sides", [(2, 2, 2), (5, 7, 9), (16, 16, 16), (17, 17, 17)])
def test_it_is_the_default_for_many_small_matrices(dtype, sides):
    assert _plans(H100, 10**6, *sides, dtype)[0].algorithm == "small"
