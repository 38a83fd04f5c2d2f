"""`scaled_dot_product_attention` where torch's would be, and the other functions when traced."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils.flop_counter import FlopCounterMode

import hpc_ops
from hpc_ops import flash_attention, flash_attention_varlen
from hpc_ops import scaled_dot_product_attention as sdpa
from hpc_ops.attention.planning import backward_planner, forward_planner
from hpc_ops.attention.problem import FAR, Band, Problem, Size
from hpc_ops.profiling.accuracy import assert_accurate
from tests.attention import formula
from tests.contract.case import HALVES, Call, Case, Make
from tests.contract.opinfo import check_samples
from tests.contract.planning import H100
from tests.contract.trial import OpRecorder, Trial, noting


def heads(device, queries=9, keys=13, dtype=torch.bfloat16, kv_heads=4):
    make = Make(device, dtype)
    return make(3, 4, queries, 16), make(3, kv_heads, keys, 16), make(3, kv_heads, keys, 16)


def judge(call, ours=sdpa, stock=formula.sdpa):
    Trial(Case("sdpa", None, ours, stock), call).check()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_torchs_samples(device, dtype):
    check_samples(
        *("nn.functional.scaled_dot_product_attention", sdpa, device, dtype),
        keep=lambda sample: not sample.kwargs["dropout_p"],
        stock=formula.sdpa,
        same_strides=False,
    )


@settings(max_examples=80)
@given(
    data=st.data(), grouped=st.booleans(), kind=st.sampled_from([None, "causal", "bool", "bias"])
)
def test_any_broadcast_and_mask(device, data, grouped, kind):
    make, sizes = Make(device, torch.float16), st.sampled_from([1, 5, 70])
    lead = [*data.draw(st.lists(st.integers(1, 3), max_size=2)), 4]
    queries, keys = data.draw(sizes), data.draw(st.sampled_from([5, 70]))
    # With one visible key two gradients are zero, and ours only up to the rounding of their terms.
    queries = max(queries, 2) if kind == "causal" else queries
    depth, value_depth = (data.draw(st.sampled_from([8, 20, 64])) for _ in range(2))

    def broadcasting(shape, least):
        kept = shape[len(shape) - data.draw(st.integers(least, len(shape))) :]
        return [data.draw(st.sampled_from([size, size, 1])) for size in kept]

    leads = [broadcasting(lead, int(grouped)) for _ in range(3)]
    if grouped:
        for own, counts in zip(leads, ([4], [1, 2, 4], [1, 2, 4]), strict=True):
            own[-1] = data.draw(st.sampled_from(counts))
    tails = (queries, depth), (keys, depth), (keys, value_depth)
    q, k, v = (make(*own, *tail) for own, tail in zip(leads, tails, strict=True))
    mask = None
    if kind in ("bool", "bias"):
        scores = torch.broadcast_shapes(leads[0], [*leads[1][:-1], 1] if grouped else leads[1])
        mask = make(*broadcasting([*scores, queries], 1), keys)
        mask = mask if kind == "bias" else mask > -0.5
    options = {"is_causal": kind == "causal", "enable_gqa": grouped}
    judge(Call(q, k, v, mask, **options))


@pytest.mark.parametrize("empty", range(5))
def test_a_size_of_zero(device, empty):
    batch, count, queries, keys, value_depth = (0 if i == empty else 8 for i in range(5))
    make = Make(device, torch.bfloat16)
    shapes = (queries, 8), (keys, 8), (keys, value_depth)
    inputs = [make(batch, count, *shape) for shape in shapes]
    out = sdpa(*inputs)
    assert out.shape == (batch, count, queries, value_depth) and not out.any()
    assert not any(grad.any() for grad in torch.autograd.grad(out.sum(), inputs))


@pytest.mark.parametrize(("queries", "keys"), [(9, 13), (13, 13)])
def test_torchs_causal_biases_stay_on_the_kernels(device, queries, keys):
    call, ones = (
        Call(*heads(device, queries, keys)),
        torch.ones(queries, keys, device=device).bool(),
    )
    for make_bias, diagonal in ((causal_upper_left, 0), (causal_lower_right, keys - queries)):
        bias, mask = make_bias(queries, keys), ones.tril(diagonal)
        judge(call, partial(sdpa, attn_mask=bias), partial(formula.sdpa, attn_mask=mask))
        with OpRecorder() as recorder, torch.autocast(device, torch.float16):
            assert sdpa(*call.args, bias).dtype == torch.float16
        assert torch.ops.hpc_ops.attention.default in recorder.calls
        with hpc_ops.settings(strict=False):
            wide = [tensor.double() for tensor in call.args]
            torch.testing.assert_close(sdpa(*wide, bias), formula.sdpa(*wide, mask))
        with pytest.raises(ValueError, match="`is_causal` to be False"):
            sdpa(*call.args, bias, is_causal=True)


def test_errors_are_of_torchs_kinds(device):
    (q, k, v), lines = heads(device), []
    for changes in (
        {"query": q[0, 0, 0]},
        {"key": k.half()},
        {"key": k[..., :8]},
        {"key": k[:, :2], "value": v[:, :2]},
        {"key": k[:, :3], "value": v[:, :3], "enable_gqa": True},
        {"key": k[:2], "value": v[:2]},
        {"value": v[:, :, :5]},
        {"attn_mask": q.new_zeros(9, 12)},
        {"attn_mask": q.new_zeros(9, 13).long()},
        {"dropout_p": 1.5},
    ):
        arguments = {"query": q, "key": k, "value": v} | changes
        with noting(list(changes)):
            with pytest.raises(Exception) as expected, sdpa_kernel(SDPBackend.MATH):
                F.scaled_dot_product_attention(**arguments)
            with pytest.raises(expected.type) as error:
                sdpa(**arguments)
        lines.append(str(error.value).removeprefix("hpc_ops.scaled_dot_product_attention: "))
    assert_expected_inline(
        "\n".join(lines),
        """\
expected `query` to have at least 2 dimensions, got shape [16]
expected `key` to have dtype torch.bfloat16, got torch.float16
expected `key` to have the head size of `query`, 16, got 8
expected `key` to have a number of heads that is 1 or 4, got 2
expected `key` to have a number of heads that divides the 4 of `query`, got 3
expected `key` to have batch sizes that broadcast with [3], got [2]
expected `value` to have the batch, heads and length of `key`, [3, 4, 13], got [3, 4, 5]
expected `attn_mask` to broadcast to [3, 4, 9, 13], got [9, 12]
expected `attn_mask` to have dtype torch.bool or torch.float32 or torch.bfloat16, got torch.int64
expected `dropout_p` to be from 0 to 1, got 1.5""",
    )


def test_messages_of_flash_attention(device):
    (q, k, v), lines = heads(device), []
    packed, offsets = q[0].transpose(0, 1), torch.tensor([0, 9], device=device)
    for call in (
        lambda: flash_attention(q[0], k, v),
        lambda: flash_attention(q, k[:, :3], v[:, :3]),
        lambda: flash_attention(q, k, v, window=4),
        lambda: flash_attention(q, k, v, softcap=-1.0),
        lambda: flash_attention(q, k, v, sinks=q.new_zeros(3)),
        lambda: flash_attention(q, k, v.new_zeros(3, 4, 13, 264)),
        lambda: flash_attention_varlen(q, k, v, offsets, offsets, 9, 9),
        lambda: flash_attention_varlen(*[packed] * 3, [0, 9], offsets, 9, 9),
        lambda: flash_attention_varlen(*[packed] * 3, None, None, 9, 9),
        lambda: flash_attention_varlen(*[packed] * 3, offsets, offsets[:1], 9, 9),
        lambda: flash_attention_varlen(*[packed] * 3, offsets, offsets.float(), 9, 9),
    ):
        with pytest.raises((RuntimeError, TypeError, ValueError)) as error:
            call()
        lines.append(f"{error.typename}: {error.value}")
    assert_expected_inline(
        "\n".join(lines),
        """\
RuntimeError: hpc_ops.flash_attention: expected `q` to have 4 dimensions, got shape [4, 9, 16]
RuntimeError: hpc_ops.flash_attention: expected `k` to have a number of heads that divides the 4 of `q`, got 3
ValueError: hpc_ops.flash_attention: expected `window` to be (left, right), each a number of keys or None, got 4
ValueError: hpc_ops.flash_attention: expected `softcap` to be a positive number or None, got -1.0
RuntimeError: hpc_ops.flash_attention: expected `sinks` to have shape [4], got [3]
RuntimeError: hpc_ops.flash_attention: expected `v` to have a head size to 256, got 264
RuntimeError: hpc_ops.flash_attention_varlen: expected `q` to be [tokens, heads, size], got shape [3, 4, 9, 16]
TypeError: hpc_ops.flash_attention_varlen: expected `cu_seqlens_q` to be a tensor, got list
TypeError: hpc_ops.flash_attention_varlen: expected `cu_seqlens_q` to be a tensor, got NoneType
RuntimeError: hpc_ops.flash_attention_varlen: expected `cu_seqlens_k` to have shape [2], got [1]
RuntimeError: hpc_ops.flash_attention_varlen: expected `cu_seqlens_k` to have dtype torch.int32 or torch.int64, got torch.float32""",
    )


def test_schemas():
    ops = torch.ops.hpc_ops.attention, torch.ops.hpc_ops.attention_backward
    assert_expected_inline(
        "\n".join(str(op.default._schema) for op in ops),
        """\
hpc_ops::attention(Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? sinks, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, SymInt max_seqlen_q, SymInt max_seqlen_k, float? scale, float? softcap, int left, int right, bool bottom_right, float dropout_p, Tensor? key, int seed, int offset, str? algorithm) -> (Tensor, Tensor, Tensor?)
hpc_ops::attention_backward(Tensor grad, Tensor? lse_grad, Tensor out, Tensor lse, Tensor? peaks, bool wants_mask_grad, Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? sinks, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, SymInt max_seqlen_q, SymInt max_seqlen_k, float? scale, float? softcap, int left, int right, bool bottom_right, float dropout_p, Tensor? key, int seed, int offset, str? algorithm) -> (Tensor, Tensor, Tensor, Tensor?, Tensor?)""",
    )


def test_plans():
    problems = (
        Problem(Size(8, 16, 16, n, n, 64, 64), torch.half, Band(FAR, FAR, False), None, None, False)
        for n in (49, 4096)
    )
    planners = forward_planner, backward_planner
    chosen = [[next(p.propose(H100, problem)).algorithm for p in planners] for problem in problems]
    assert_expected_inline(str(chosen), """[['short', 'short'], ['wgmma', 'wgmma']]""")


def test_second_derivatives(device):
    def second(attend, dtype):
        inputs = [
            tensor.to(dtype) for tensor in (*heads(device), Make(device, torch.bfloat16)(9, 13))
        ]
        with sdpa_kernel(SDPBackend.MATH):
            loss = attend(*inputs).square().sum()
        first = torch.autograd.grad(loss, inputs, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in first), inputs)

    stock, exact = (second(F.scaled_dot_product_attention, d) for d in (torch.half, torch.double))
    with hpc_ops.settings(strict=False):
        assert_accurate(second(sdpa, torch.half), stock, exact)


def test_flops_are_counted_as_for_torchs_flash_attention(device):
    with FlopCounterMode(display=False) as counter:
        out = sdpa(*heads(device, kv_heads=2), enable_gqa=True)
        forward = counter.get_total_flops()
        out.sum().backward()
    assert forward == 4 * 3 * 4 * 9 * 13 * 16
    assert counter.get_total_flops() == 3.5 * forward


def _masked(q, k, v):
    return sdpa(q, k, v, q[:, :1, :, :1] > k[:, :1, None, :, 0], enable_gqa=True)


def _broadcast(q, k, v):
    return sdpa(q[0], k[:, :1], v[:, :1], q[0, 0, :, :1] * k[0, 0, :, 0])


def _windowed(q, k, v):
    return flash_attention(q, k, v, causal=True, window=(3, 0), softcap=20.0, return_lse=True)


def _packed(q, k, v):
    offsets = (torch.arange(4, device=q.device) * t.shape[2] for t in (q, k))
    tokens = (t.transpose(1, 2).flatten(0, 1) for t in (q, k, v))
    return flash_attention_varlen(*tokens, *offsets, q.shape[2], k.shape[2], causal=True)


@pytest.mark.slow
@pytest.mark.parametrize("function", [_masked, _broadcast, _windowed, _packed])
def test_one_graph_serves_every_length(device, function):
    torch.compiler.reset()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for lengths in ((9, 13), (70, 130), (24, 24)):
            inputs = heads(device, *lengths, kv_heads=2)
            torch.testing.assert_close(compiled(*inputs), function(*inputs), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("make_bias", [causal_upper_left, causal_lower_right])
def test_a_causal_bias_compiles(device, make_bias):
    torch.compiler.reset()
    inputs = *heads(device), make_bias(9, 13)
    compiled = torch.compile(sdpa, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(*inputs), sdpa(*inputs), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("function", [_masked, _windowed, _packed])
def test_export_with_dynamic_lengths(device, function):
    class Model(torch.nn.Module):
        def forward(self, q, k, v):
            return function(q, k, v)

    queries, keys = ({2: torch.export.Dim(name, min=2)} for name in ("queries", "keys"))
    example, other = heads(device, kv_heads=2), heads(device, 33, 20, kv_heads=2)
    program = torch.export.export(Model(), example, dynamic_shapes=(queries, keys, keys))
    assert "hpc_ops.attention" in str(program.graph)
    torch.testing.assert_close(program.module()(*other), function(*other), rtol=0, atol=0)
