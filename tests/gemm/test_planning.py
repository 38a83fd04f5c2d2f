"""What must hold of every plan, however the tilings are ranked."""

import pytest
import torch
from expecttest import assert_expected_inline
from hypothesis import given, settings
from hypothesis import strategies as st

from hpc_ops.gemm.operands import describe
from hpc_ops.gemm.planning import planner
from hpc_ops.gemm.routes.dense import DenseLaunch
from hpc_ops.gemm.routes.dense.tilings import BLOCK
from hpc_ops.runtime.layout import ceil_div
from tests.contract.planning import CARDS, H100, assert_plans_fit

# An H100 for PCIe, and the smallest slice of one.
HOPPERS = (
    H100,
    H100._replace(multiprocessors=114, resident_clusters=(114, 57, 26, 12)),
    H100._replace(multiprocessors=16, resident_clusters=(16, 8, 4, 2)),
)
SIDES = st.one_of(st.integers(1, 600), st.integers(1, 70_000))


def dense(*shape):
    return shape, torch.empty(shape, device="meta").stride(), True


def problem(m, n, k, batch=()):
    return dense(*batch, m, k), dense(*batch, n, k), None, *[torch.bfloat16] * 2, *[False] * 3


def test_every_card_has_a_plan_that_fits():
    sizes = (1, 1, 1), (7, 50, 712), (8192, 8192, 8192), (16, 4096, 65536), (8, 8, 8, (65537,))
    assert_plans_fit(planner, (problem(*size) for size in sizes))


@pytest.mark.parametrize("card", CARDS)
def test_only_hopper_is_offered_the_kernel(card):
    plans = list(planner.propose(card, *problem(4096, 4096, 4096)))
    assert any(plan.algorithm == "wgmma" for plan in plans) == card.is_hopper


def test_each_kind_of_shape_goes_to_its_route():
    sizes = (
        (3, 5, 7),
        (100, 90, 301),
        (12, 6144, 5120),
        (96, 96, 50_048),
        (6144, 2560, 3072),
        (5001, 3001, 2001),
        (12, 12, 12, (50_000,)),
    )
    lines = (f"{size}: {planner.propose(H100, *problem(*size))[0].algorithm}" for size in sizes)
    assert_expected_inline(
        "\n".join(lines),
        """\
(3, 5, 7): vector
(100, 90, 301): pipelined
(12, 6144, 5120): few_rows
(96, 96, 50048): few_rows
(6144, 2560, 3072): wgmma
(5001, 3001, 2001): wgmma
(12, 12, 12, (50000,)): small""",
    )


@pytest.mark.parametrize("size", [(2**31, 8, 8), (8, 2**31, 8), (8, 8, 2**31), (2**23, 2**23, 8)])
def test_sizes_past_32_bit_coordinates_go_to_cublas(size):
    assert [plan.algorithm for plan in planner.propose(H100, *problem(*size))] == ["cublas"]


@settings(max_examples=100)
@given(st.sampled_from(HOPPERS), st.sampled_from([1, 3, 200]), SIDES, SIDES, SIDES)
def test_every_tiling_meets_the_kernels_terms(card, batch, m, n, k):
    plans = planner.propose(card, *problem(m, n, k, (batch,)))
    plans = [plan for plan in plans if isinstance(plan.config, DenseLaunch)]
    assert plans
    for plan in plans:
        tiling, steps = plan.config.tiling, ceil_div(k, BLOCK)
        overlap = plan.config.overlap
        patch_m = tiling.tile_m * tiling.cluster_m
        patch_n = (tiling.tile_n - overlap) * tiling.cluster_n
        patches = batch * ceil_div(m, patch_m) * ceil_div(max(n - overlap, 1), patch_n)
        units = patches + tiling.split_patches * (tiling.splits - 1)
        assert (
            1 <= tiling.clusters <= min(units, card.clusters(tiling.cluster_m * tiling.cluster_n))
        )
        assert tiling.band >= 1 and 2 <= tiling.stages <= 12
        assert plan.shared_bytes <= card.shared_bytes
        assert tiling.split_patches <= patches
        if tiling.split_patches:
            rest, parts = steps - tiling.first_steps, tiling.splits - 1
            assert tiling.first_steps > 0 and (parts - 1) * ceil_div(rest, parts) < rest, "empty"
            assert (patches - tiling.split_patches) % tiling.clusters == 0
            assert tiling.split_patches < tiling.clusters
            assert 2 <= tiling.splits <= 33
        assert 4 * tiling.partial_sums <= min(plan.workspace_bytes, 2**26)


@pytest.mark.parametrize("transpose", [False, True])
def test_aligned_slices_are_not_copied_in_either_major_order(transpose):
    tensor = torch.empty(3, 40, 96, device="meta")[:, 3:, 8:29]
    tensor = tensor.mT if transpose else tensor
    operand = describe(tensor.shape, tensor.stride(), True, tensor.shape)
    assert operand == ((96, 40 * 96, not transpose), 0, None)


def copy_of(tensor, lines):
    """What the kernel makes of these lines."""
    shape = lines.groups, lines.group_lines, lines.length
    source = tensor.as_strided(shape, (lines.group_stride, lines.stride, lines.step))
    return torch.cat([source, source.new_zeros(*shape[:2], lines.target_stride - lines.length)], -1)


DIMENSIONS = st.tuples(st.sampled_from([1, 2, 5, 8]), st.sampled_from([0, 1, 2, 8, 16, 40, 64]))


@settings(max_examples=300)
@given(st.tuples(DIMENSIONS, DIMENSIONS, DIMENSIONS), st.booleans(), st.booleans(), st.booleans())
def test_any_operand_is_read_as_its_own_values(dimensions, batched, aligned, transposable):
    shape, strides = zip(*dimensions, strict=True)
    tensor = torch.arange(1500).as_strided(shape, strides, int(not aligned))
    size = shape if batched else (1, shape[0] * shape[1], shape[2])
    operand = describe(shape, strides, aligned, size, transposable=transposable)
    stride, batch_stride, row_major = operand.layout
    assert stride > 0 and stride % 8 == batch_stride % 8 == 0 and (row_major or transposable)
    source = copy_of(tensor, operand.source) if operand.copied_elements else tensor
    assert source.storage_offset() == 0 and operand.copied_elements in (0, source.numel())
    seen = source.as_strided(size, (batch_stride, *((stride, 1) if row_major else (1, stride))))
    assert torch.equal(seen, tensor.reshape(size))
