import itertools
import math
from functools import partial

import pytest
import torch
from expecttest import assert_expected_inline
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import hpc_ops
from hpc_ops.attention.decoding import execution
from hpc_ops.attention.problem import FAR, Band, Size
from hpc_ops.profiling.accuracy import assert_accurate, upcast
from tests.attention.cases_decode import step, stock_decode
from tests.contract.case import FLOATS, Make
from tests.contract.planning import H100, assert_plans_fit


def run(call, function=hpc_ops.flash_decode):
    return function(*call.args, **call.kwargs)


def by_each_plan(call):
    plans = hpc_ops.candidates(hpc_ops.flash_decode, *call.args, **call.kwargs)
    names = [plan.name if call.args[0].is_cuda else None for plan in plans]
    return [partial(hpc_ops.flash_decode, algorithm=name) for name in names]


def assert_like_stock(out, call):
    stock, exact = (run(call.map(copy), stock_decode) for copy in (torch.clone, upcast))
    assert_accurate(out, stock, exact, "out")


def counting(device, lengths, capacity, pages=None):
    """Scores of zero, and values that count the slots, so that an output is a mean of slots."""
    pages = pages or len(lengths)
    values = torch.arange(pages * capacity, device=device).view(pages, 1, -1, 1).repeat(1, 1, 1, 8)
    q = torch.zeros(len(lengths), 2, 1, 8, device=device)
    return q, torch.zeros_like(values).float(), values.float(), torch.tensor(lengths, device=device)


@pytest.mark.parametrize("dtype", FLOATS)
def test_unused_slots_may_hold_nan(device, dtype):
    call = step(Make(device, dtype), [0, 5, 16, 131], (4, 2), (64, 64), return_lse=True)
    spoilt = call.map(torch.clone)
    for batch, length in enumerate(call.args[3].tolist()):
        spoilt.args[1][batch, :, length:] = spoilt.args[2][batch, :, length:] = math.nan
    for function in by_each_plan(call):
        out, lse = run(call, function)
        assert all(map(torch.equal, run(spoilt, function), (out, lse)))
    assert not out[0].any() and lse[0].isneginf().all() and lse[1:].isfinite().all()


def test_pages_behind_the_window_may_be_freed(device):
    call = step(Make(device, torch.float16), [100], (2, 1), (32, 32), page=16, window=(40, 0))
    freed = call.map(torch.clone)
    table = freed.kwargs["page_table"]
    freed.args[2][table[0, 3], :, :11] = math.nan
    table[0, :3] = -1
    for function in by_each_plan(call):
        assert torch.equal(run(freed, function), run(call, function))


def test_a_lost_page_spoils_only_its_sequence(device):
    call = step(Make(device, torch.float16), [300, 300], (4, 2), (64, 64), page=16)
    lost = call.map(torch.clone)
    lost.kwargs["page_table"][0, 9] = 2**31 - 1
    for function in by_each_plan(call):
        out = run(lost, function)
        assert out[0].isnan().all() and torch.equal(out[1], run(call, function)[1])


@pytest.mark.gpu
def test_the_kernel_before_may_still_be_writing_the_lengths(device):
    call = step(Make(device, torch.float16), [700] * 40, (4, 1), (64, 64))
    # A long step of decoding writes them, as the bits of the value that it appends.
    caches = torch.zeros(2, 1, 1, 60001, 40, device=device)
    lengths, cached = caches[1, 0, 0, -1].view(torch.int32), torch.tensor([60000], device=device)
    for function in by_each_plan(call) * 2:
        wanted = torch.randint_like(lengths, 700)
        expected = function(*call.args[:3], wanted)
        new = wanted.view(torch.float32).view(1, 1, 1, -1)
        torch.cuda._sleep(2_000_000)
        hpc_ops.flash_decode(new, *caches, cached, k=new, v=new)
        assert torch.equal(function(*call.args[:3], lengths), expected)


def test_lengths_are_held_to_the_cache(device):
    out = hpc_ops.flash_decode(*counting(device, [-3, 2**40, 21, -(2**40)], 20))
    torch.testing.assert_close(out[:, 0, 0, 0].cpu(), torch.tensor([0, 29.5, 49.5, 0]))


def test_keys_past_the_capacity_are_attended_but_not_stored(device):
    q, k_cache, v_cache, lengths = counting(device, [3, 4], 6)
    expected, new = v_cache.clone(), torch.full((2, 1, 2, 8), 100.0, device=device)
    out = hpc_ops.flash_decode(q, k_cache[:, :, :4], v_cache[:, :, :4], lengths, k=new, v=new)
    expected[0, :, 3] = 100
    assert torch.equal(v_cache, expected) and k_cache.count_nonzero() == 8
    torch.testing.assert_close(out[:, 0, 0, 0].cpu(), torch.tensor([203 / 5, 230 / 6]))


@pytest.mark.parametrize("page", [-1, 2, 2**31 - 1, -(2**31)])
def test_a_page_that_does_not_exist(device, page):
    q, k_cache, v_cache, lengths = counting(device, [20, 16, 3], 16, pages=4)
    before, new = v_cache.clone(), torch.zeros(3, 1, 1, 8, device=device)
    table = torch.tensor([[0, page], [1, page], [page, 0]], dtype=torch.int32, device=device)
    caches = k_cache[1:3], v_cache[1:3]
    out = hpc_ops.flash_decode(q, *caches, lengths, k=new, v=new, page_table=table)
    assert torch.equal(v_cache, before) and out[0].isnan().all() and out[2].isnan().all()
    torch.testing.assert_close(out[1], torch.full_like(out[1], sum(range(32, 48)) / 17))


@pytest.mark.parametrize(("batch", "queries", "capacity"), [(0, 1, 4), (2, 0, 4), (2, 1, 0)])
def test_empty_sizes(device, batch, queries, capacity):
    q = torch.randn(batch, 2, queries, 8, device=device)
    k_cache, v_cache = torch.zeros(2, batch, 1, capacity, 8, device=device)
    new = torch.ones(batch, 1, 1, 8, device=device)
    lengths = torch.zeros(batch, dtype=torch.int32, device=device)
    out = hpc_ops.flash_decode(q, k_cache, v_cache, lengths, k=new, v=new)
    torch.testing.assert_close(out, torch.ones_like(q))
    assert v_cache[:, :, :1].all() and not v_cache[:, :, 1:].any()


@given(
    lengths=st.lists(st.integers(0, 300), min_size=1, max_size=40),
    heads=st.sampled_from([(1, 1), (6, 2), (7, 1), (24, 1)]),
    depth=st.sampled_from([8, 20, 96, 160]),
    queries=st.integers(1, 5),
    new=st.integers(0, 3),
    page=st.sampled_from([None, 5, 16, 48]),
    window=st.sampled_from([None, (None, 0), (33, 0), (2, 1)]),
    dtype=st.sampled_from(FLOATS),
)
def test_random_steps(device, lengths, heads, depth, dtype, **options):
    call = step(Make(device, dtype), lengths, heads, (depth, depth), **options)
    ours = call.map(torch.clone)
    assert_like_stock(run(ours), call)
    run(call, stock_decode)
    assert all(map(torch.equal, ours.args, call.args))


@pytest.mark.gpu
def test_a_graph_follows_the_lengths(device):
    make = Make(device, torch.bfloat16)
    call = step(make, [3000, 10, 500], (8, 2), (128, 128), new=1, page=16)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = run(call)
    for lengths in ([3000, 10, 500], [0, 0, 0], [1, 2999, 64], [3000, 3000, 3000]):
        call.args[3].copy_(torch.tensor(lengths))
        graph.replay()
        assert_like_stock(out, call)


@pytest.mark.gpu
@pytest.mark.slow
def test_compiled_code_does_not_copy_the_cache(device):
    call = step(Make(device, torch.bfloat16), [60000, 9], (4, 2), (128, 128), new=1)
    compiled = torch.compile(hpc_ops.flash_decode, fullgraph=True)
    assert_like_stock(run(call, compiled), call)
    torch.cuda.reset_peak_memory_stats()
    run(call, compiled)
    assert (
        torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < call.args[1].nbytes / 4
    )


def test_autocast_follows_the_cache(device):
    call = step(Make(device, torch.float16), [9, 30], (4, 2), (16, 16), new=1)
    wide = call.replace({key: call.tensors()[key].float() for key in (0, "k", "v")})
    expected = run(call.map(torch.clone))
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(run(wide), expected)


def test_appending_makes_saved_caches_stale(device):
    call = step(Make(device, torch.float32), [3], (1, 1), (8, 8), new=1)
    product = (call.args[1] * torch.ones((), device=device, requires_grad=True)).sum()
    run(call)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_flops(device):
    with FlopCounterMode(display=False) as counter:
        run(step(Make(device, torch.float32), [13, 2], (4, 2), (8, 24), page=8))
    assert counter.get_total_flops() == 2 * (2 * 4) * 16 * (8 + 24)


def test_every_card_has_a_launch():
    sizes = [
        Size(batch, heads, 8, 1, keys, depth, depth)
        for batch, heads, keys in ((1, 32, 900), (2, 128, 0), (3, 8, 70), (40000, 256, 4096))
        for depth in (8, 128, 256)
    ]
    dtypes, band = (torch.float16, torch.float32), Band(FAR, FAR, True)
    assert_plans_fit(execution._planner, itertools.product(sizes, dtypes, [band], [True]))


def test_which_kernel_takes_a_step():
    def chosen(batch, keys, dtype=torch.bfloat16, is_dense=True):
        problem = Size(batch, 32, 8, 1, keys, 128, 128), dtype, Band(FAR, FAR, True), is_dense
        return next(execution._planner.propose(H100, *problem)).name

    names = chosen(1, 900), chosen(50, 5000), chosen(50, 5000, is_dense=False)
    assert_expected_inline(
        " ".join([*names, chosen(1, 900, torch.float32)]),
        """decode:teams8x2/64 decode:streamed8x3/132 decode:4x2/132 decode:4x2/120""",
    )


def test_messages(device):
    call = step(Make(device, torch.float32), [5, 2], (4, 2), (8, 8), new=1, page=16)
    q, k_cache, _, lengths = call.args
    messages = []
    for change in (
        {0: q.clone().requires_grad_()},
        {1: k_cache.half()},
        {1: k_cache[:1].expand_as(k_cache)},
        {3: [5, 2]},
        {3: lengths[:1]},
        {"v": None},
        {"k": q},
        {"page_table": call.kwargs["page_table"].long()},
        {"page_table": lengths},
    ):
        with pytest.raises((RuntimeError, TypeError, ValueError)) as caught:
            run(call.replace(change))
        messages.append(str(caught.value))
    assert_expected_inline(
        "\n".join(messages),
        """\
hpc_ops.flash_decode: expected `q` to need no gradient, as decoding has none (call it under torch.no_grad(), or train with flash_attention), got a tensor that requires grad
hpc_ops.flash_decode: expected `k_cache` to have dtype torch.float32, got torch.float16
hpc_ops.flash_decode: expected `k_cache` to have a place in memory for each element, since it is written, got strides [0, 128, 8, 1]
hpc_ops.flash_decode: expected `lengths` to be a tensor, got list
hpc_ops.flash_decode: expected `lengths` to have shape [2], got [1]
hpc_ops.flash_decode: expected `v` to be given with `k`, got None
hpc_ops.flash_decode: expected `k` to have shape [2, 2, 1, 8], got [2, 4, 1, 8]
hpc_ops.flash_decode: expected `page_table` to have dtype torch.int32, got torch.int64
hpc_ops.flash_decode: expected `page_table` to have shape [2, most pages], got [2]""",
    )


def test_schema():
    assert_expected_inline(
        str(torch.ops.hpc_ops.append_and_decode.default._schema),
        """hpc_ops::append_and_decode(Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor lengths, Tensor? k, Tensor? v, Tensor? page_table, Tensor? sinks, float? scale, float? softcap, int left, int right, str? algorithm) -> (Tensor, Tensor)""",
    )
