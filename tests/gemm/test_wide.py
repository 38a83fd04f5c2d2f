"""The Hopper kernels with an fp32 output: their plans, and what the contract cases do not reach."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hpc_ops
from hpc_ops.gemm.execution import run_product
from hpc_ops.gemm.planning import planner
from hpc_ops.gemm.routes.wide import WideLaunch
from hpc_ops.gemm.routes.wide.tilings import steps_of
from hpc_ops.runtime.layout import ceil_div
from tests.contract.planning import H100
from tests.gemm.test_planning import HOPPERS, SIDES

# The factors' dtype, and whether TF32 is allowed.
PRECISIONS = (torch.float32, False), (torch.float32, True), (torch.bfloat16, False)


def wide_plans(card, x, weight, tf32=False):
    placements = ((t.shape, t.stride(), True) for t in (x, weight))
    plans = planner.propose(card, *placements, None, x.dtype, torch.float32, tf32, False, False)
    return [plan for plan in plans if isinstance(plan.config, WideLaunch)]


@given(st.sampled_from(HOPPERS), st.sampled_from(PRECISIONS), st.integers(1, 200), *[SIDES] * 3)
def test_every_tiling_meets_the_kernels_terms(card, precision, batch, m, n, k):
    x, weight = (torch.empty(batch, rows, k, dtype=precision[0], device="meta") for rows in (m, n))
    plans = wide_plans(card, x, weight, precision[1])
    assert len({plan.name for plan in plans}) == len(plans) > 0
    for plan in plans:
        launch, tiling = plan.config, plan.config.tiling
        patch_m, patch_n = tiling.tile_m * tiling.cluster_m, tiling.tile_n * tiling.cluster_n
        patches = batch * ceil_div(launch.size.m, patch_m) * ceil_div(launch.size.n, patch_n)
        units = patches + tiling.split_patches * (tiling.splits - 1)
        assert 1 <= tiling.clusters <= min(units, card.clusters(tiling.cluster_size))
        assert plan.shared_bytes <= card.shared_bytes
        assert tiling.cluster_size == 1 or not (launch.a.gathered or launch.b.gathered)
        if tiling.split_patches:
            rest = steps_of(launch.method, k) - tiling.first_steps
            assert rest > (tiling.splits - 2) * ceil_div(rest, tiling.splits - 1), "an empty part"


@pytest.mark.parametrize("k", [65536, 65537])
def test_the_workspace_does_not_grow_with_fp32_factors(k):
    factor = torch.empty(65536, k, device="meta")
    assert max(plan.workspace_bytes for plan in wide_plans(H100, factor, factor)) < 2**25


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [(328, 296, 72), (1700, 1432, 264), (137, 75, 2056)])
def test_the_residual_may_be_the_output(device, dtype, size):
    m, n, k = size
    x, weight, start = (torch.randint(-4, 5, s, device=device) for s in ((m, k), (n, k), (m, n)))
    expected = (start + x.double() @ weight.double().T).float()
    x, weight, start = x.to(dtype), weight.to(dtype), start.float()
    for plan in hpc_ops.candidates(hpc_ops.addmm, start, x, weight.T, out_dtype=torch.float32):
        out = start.clone()
        scales = 1.0, 1.0
        run_product((out, None), x, weight, None, out, *scales, None, False, out.dtype, plan.name)
        assert torch.equal(out, expected), plan.name
