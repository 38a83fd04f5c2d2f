"""What the thin routes offer, checked against what their launchers require."""

import math
import random

import pytest
import torch

from hpc_ops.gemm.problem import Problem, Size
from hpc_ops.gemm.routes import few_rows
from hpc_ops.gemm.routes.few_rows.cuts import sides
from hpc_ops.gemm.routes.few_rows.direct import DotsLaunch, VectorLaunch
from tests.contract.planning import CARDS, H100


def problem(m, n, k, dtype=torch.bfloat16, majors="rr"):
    x, weight = (
        ((rows, k), (k, 1) if major == "r" else (1, rows), True)
        for rows, major in zip((m, n), majors, strict=True)
    )
    return Problem(Size(1, m, n, k), x, weight, None, dtype, dtype, False, False, False)


def random_problems(count):
    draw = random.Random(0)
    for _ in range(count):
        multiple = draw.choice([1, 8])
        size = (multiple * round(math.exp(draw.uniform(0, top))) for top in (5, 10, 13))
        tokens, rows, k = size
        m, n = draw.sample([tokens, rows], 2)
        dtype = draw.choice([torch.bfloat16, torch.float16, torch.float32])
        yield problem(m, n, k, dtype, draw.choice(["rr", "rc", "cr", "cc"]))


def step_depth(config, dtype):
    if not isinstance(config, VectorLaunch):
        return 64
    if dtype == torch.float32:
        return 4 * config.team.depth_lanes
    return 64 if config.k_major else 16


@pytest.mark.parametrize("card", CARDS[:4], ids=["H100", "portable", "A100", "RTX 3090"])
def test_every_offer_can_be_launched(card):
    offered = set()
    for product in random_problems(400):
        plans = [offer.plan for offer in few_rows.offers(card, product)]
        assert len({plan.name for plan in plans}) == len(plans)
        for plan in plans:
            offered.add(plan.algorithm)
            assert plan.shared_bytes <= card.shared_bytes
            if isinstance(plan.config, DotsLaunch):
                assert plan.config.threads % plan.config.lanes == 0
                continue
            cut, steps = plan.config.cut, product.size.k / step_depth(plan.config, product.dtype)
            assert cut.cluster * cut.parts <= math.ceil(steps)
            assert cut.cluster <= card.cluster_sizes[-1]
            assert cut.swapped == sides(product.size)[0]
            assert plan.workspace_bytes < 2**28
    assert offered == ({"few_rows", "vector"} if card.is_hopper else {"vector"})


@pytest.mark.parametrize("rows", [4096, 5000, 11008, 14336, 28672])
def test_a_wide_layer_keeps_nearly_all_of_the_card_streaming(rows):
    cut = min(few_rows.offers(H100, problem(16, rows, 4096)), key=lambda o: o[0]).plan.config.cut
    blocks = math.ceil(rows / cut.tile_rows) * math.ceil(16 / cut.tile_tokens) * cut.cluster
    assert cut.parts == 1
    assert blocks / (132 * math.ceil(blocks / 132)) > 0.8


def test_fp32_offsets_along_k_stay_within_32_bits():
    offers = few_rows.offers(H100, problem(4, 2**16, 2**16, torch.float32, "rc"))
    assert not any(isinstance(offer.plan.config, VectorLaunch) for offer in offers)
