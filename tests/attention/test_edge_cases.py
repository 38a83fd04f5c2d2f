"""Inputs that have broken other attention kernels, mostly without a sign."""

import math
from functools import partial

import pytest
import torch

import hpc_ops
from hpc_ops.profiling.accuracy import assert_accurate, upcast
from tests.attention import formula
from tests.contract import FLOATS, Make
from tests.contract.memory import offset, sliced, stepped, transposed


@pytest.fixture(params=FLOATS, ids=str)
def make(device, request):
    return Make(device, request.param)


@pytest.fixture
def sdpa(algorithm):
    return partial(hpc_ops.scaled_dot_product_attention, algorithm=algorithm)


@pytest.fixture
def flash(algorithm):
    return partial(hpc_ops.flash_attention, algorithm=algorithm)


@pytest.fixture
def varlen(algorithm):
    return partial(hpc_ops.flash_attention_varlen, algorithm=algorithm)


def level(make, queries, keys, first=0):
    """Equal scores, and values that count from `first`."""
    v = torch.arange(first, first + keys)[:, None].expand(1, 1, keys, 8)
    return (
        make.tensor(torch.zeros(1, 1, queries, 8)),
        make.tensor(torch.zeros_like(v)),
        make.tensor(v),
    )


def assert_rows(out, expected):
    expected = out.new_tensor(expected)[:, None].expand_as(out)
    torch.testing.assert_close(out, expected, rtol=2 * torch.finfo(out.dtype).eps, atol=0)


def test_a_row_that_sees_nothing_gives_zeros(make, sdpa):
    heads = level(make, 4, 4, first=1)
    mask = torch.ones(4, 4, dtype=torch.bool, device=make.device).tril()
    mask[:, :2] = False
    out = sdpa(*heads, mask)
    assert_rows(out, [0, 0, 3, 3.5])
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(out.sum(), heads))


def test_the_two_causal_corners(make, flash, sdpa):
    heads = level(make, 2, 5)
    assert_rows(sdpa(*heads, is_causal=True), [0, 0.5])
    assert_rows(flash(*heads, causal=True), [1.5, 2])


def test_a_window_of_four_tokens_is_three_to_the_left(make, flash):
    assert_rows(flash(*level(make, 8, 8), window=(3, 0))[:, :, -1:], [5.5])


def test_one_key_takes_all_the_weight(make, flash):
    q, k, v = (make.tensor(torch.full((1, 1, 1, 64), value)) for value in (4, -4, 1))
    out = flash(q, k, v)
    assert_rows(out, [1])
    assert not any(gradient.any() for gradient in torch.autograd.grad(out.sum(), (q, k)))


def test_tokens_outside_the_sequences_are_ignored_and_get_zeros(make, varlen):
    offsets = make.tensor([2, 7, 7, 140], torch.int32)
    heads = [make(300, 2, 64).detach() for _ in range(3)]
    expected = varlen(*heads, offsets, offsets, 133, 133)
    for tensor in heads:
        tensor[:2] = tensor[140:] = math.nan
        tensor.requires_grad_()
    out = varlen(*heads, offsets, offsets, 133, 133)
    assert torch.equal(out, expected)
    for result in (out, *torch.autograd.grad(out.sum(), heads)):
        assert result.isfinite().all() and not result[:2].any() and not result[140:].any()


@pytest.mark.parametrize("layout", [transposed, sliced, stepped, offset])
def test_packed_results_do_not_depend_on_a_layout(make, varlen, layout):
    tensors = [make(150, count, 64).detach() for count in (4, 2, 2, 4)]
    tensors.append(make.tensor([0, 70, 150], torch.int32))

    def results(q, k, v, upstream, offsets):
        heads = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
        out = varlen(*heads, offsets, offsets, 80, 80, causal=True)
        return out, *torch.autograd.grad(out, heads, upstream)

    assert all(map(torch.equal, results(*map(layout, tensors)), results(*tensors)))


def test_nan_stays_in_its_own_sequence(make, varlen):
    offsets = make.tensor([0, 70, 200], torch.int64)
    heads = [make(200, 2, 64).detach() for _ in range(3)]
    for tensor in heads:
        tensor[70:] = math.nan
        tensor.requires_grad_()
    out = varlen(*heads, offsets, offsets, 130, 130)
    for result in (out, *torch.autograd.grad(out.sum(), heads)):
        assert result[:70].isfinite().all() and result[70:].isnan().all()


@pytest.mark.gpu
def test_kernels_need_no_true_longest_length_and_survive_any_offsets(make, varlen):
    heads, offsets = [make(600, 2, 64) for _ in range(3)], make.tensor([0, 500, 600], torch.int32)
    results = (varlen(*heads, offsets, offsets, most, most) for most in (500, 1))
    assert torch.equal(*results)
    wild = make.tensor([-9, 2**31 - 1, 0, 600, 3, 10**6, -(2**31)], torch.int32)
    varlen(*heads, wild, wild.flip(0), 600, 600).sum().backward()
    torch.cuda.synchronize()


def test_a_row_masked_by_a_large_number_is_the_mean_with_its_gradients(make, sdpa):
    q, k, v = make(1, 1, 3, 8), make(1, 1, 4, 8), make(1, 1, 4, 8)
    mask = torch.full((3, 4), torch.finfo(torch.float32).min, device=make.device)
    out = sdpa(q, k, v, mask)
    mean = v.mean(2, keepdim=True).expand_as(out)
    assert_accurate(out, mean, upcast(v).mean(2, keepdim=True).expand_as(out))
    assert_rows(torch.autograd.grad(out.sum(), v)[0], [0.75] * 4)


def test_huge_scores_pick_the_best_key(make, flash):
    q, k, v = (make(1, 2, length, 64).detach() for length in (5, 300, 300))
    best = (q.double() @ k.double().mT).argmax(-1)
    assert torch.equal(flash(q, k, v, scale=1e9), v.take_along_dim(best[..., None], 2))


@pytest.mark.parametrize("sizes", [(0, 2, 5, 7), (2, 0, 5, 7), (2, 2, 0, 7), (2, 2, 5, 0)])
def test_empty_sides(make, sdpa, sizes):
    batch, count, queries, keys = sizes
    heads = [make(batch, count, length, 8) for length in (queries, keys, keys)]
    out = sdpa(*heads)
    assert out.shape == heads[0].shape
    assert not any(result.any() for result in (out, *torch.autograd.grad(out.sum(), heads)))


def test_heads_sliced_from_a_fused_projection_come_back_ready_to_merge(make, sdpa):
    q, k, v = make(2, 70, 3, 4, 32).detach().permute(2, 0, 3, 1, 4)
    out = sdpa(q, k, v)
    assert out.transpose(1, 2).is_contiguous()
    dense = sdpa(q.contiguous(), k.contiguous(), v.contiguous())
    assert dense.is_contiguous() and torch.equal(out, dense)


@pytest.mark.parametrize("shape", [(65537, 1), (1, 65537)])
def test_more_batches_or_heads_than_a_grid_dimension_holds(device, sdpa, shape):
    make = Make(device, torch.bfloat16)
    q, k, v = (make(*shape, 1, 8) for _ in range(3))
    out = sdpa(q, k, v)
    assert torch.equal(out, v)
    assert torch.equal(torch.autograd.grad(out.sum(), v)[0], torch.ones_like(v))


@pytest.mark.gpu
def test_rows_more_than_2_to_the_31_elements_apart(device, flash):
    buffer = torch.empty(2**31 + 64, device=device, dtype=torch.bfloat16)
    near = Make(device, torch.bfloat16)(1, 1, 3, 64).detach()
    far = buffer.as_strided(near.shape, (0, 0, 2**30, 1)).copy_(near)
    assert torch.equal(flash(far, far, far), flash(near, near, near))


@pytest.mark.parametrize(
    ("causal", "depth", "keys", "p"),
    [
        (False, 128, 120, 0.25),
        (True, 128, 120, 0.25),
        (False, 64, 300, 0.75),
        (True, 32, 150, 0.5),
        (False, 96, 150, 0.5),
        (False, 256, 70, 0.5),
    ],
)
def test_dropout_drops_the_same_weights_in_both_passes(make, sdpa, causal, depth, keys, p):
    q, k, v = (make(2, 3, length, depth) for length in (150, keys, keys))
    identity = torch.eye(keys, device=make.device, dtype=make.dtype).expand(2, 3, -1, -1)

    def dropped(values):
        torch.manual_seed(3)
        return sdpa(q, k, values, dropout_p=p, is_causal=causal)

    kept = torch.cat([dropped(part) for part in identity.split(depth, 3)], 3) != 0
    visible = torch.ones_like(kept).tril(0 if causal else keys)
    assert abs(kept.sum() / visible.sum() - (1 - p)) < 0.01
    assert not torch.equal(kept[0], kept[1]) and not torch.equal(kept[:, 0], kept[:, 1])

    def results(function, *heads):
        out = function(*heads)
        return [out, *torch.autograd.grad(out, heads, upstream.to(out.dtype))]

    def stock(q, k, v):
        scores = (q @ k.mT * depth**-0.5).masked_fill(~visible, -math.inf)
        return (scores.softmax(-1) * kept / (1 - p)) @ v

    upstream = make(2, 3, 150, depth).detach()
    ours = results(lambda q, k, v: dropped(v), q, k, v)
    assert_accurate(ours, results(stock, q, k, v), results(stock, *map(upcast, (q, k, v))))


@pytest.mark.parametrize("p", [0.002, 0.5, 0.99])
def test_dropout_keeps_the_mean(make, sdpa, p):
    q, k = (make.tensor(torch.zeros(4, 4, 1024, 8)) for _ in range(2))
    torch.manual_seed(0)
    shares = sdpa(q, k, k + 1, dropout_p=p)[..., 0].double()
    variance = p / (1 - p) / 1024
    rounding = torch.finfo(make.dtype).eps
    assert abs(shares.mean() - 1) < 4 * math.sqrt(variance / shares.numel()) + rounding + 2**-9
    assert abs(shares.var() - variance) < 0.05 * variance + rounding**2


def test_dropout_of_everything(make, sdpa):
    assert not sdpa(*level(make, 3, 5), dropout_p=1.0).any()


def test_the_reference_path_matches_the_formula():
    make = Make("cpu", torch.float64)
    heads = make(2, 4, 9, 8), make(2, 2, 7, 8), make(2, 2, 7, 5)
    options = {
        "causal": True,
        "window": (3, None),
        "softcap": 2.0,
        "sinks": make(4),
        "return_lse": True,
    }
    torch.testing.assert_close(
        hpc_ops.flash_attention(*heads, **options), formula.flash(*heads, **options)
    )
