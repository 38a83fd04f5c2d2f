import pytest
import torch
from expecttest import assert_expected_inline
from hypothesis import given
from hypothesis import strategies as st

import hpc_ops
from hpc_ops.rotary.planning import layout_of, planner
from tests.contract.case import FLOATS, Call, Case, Make
from tests.contract.planning import H100, assert_plans_fit
from tests.contract.trial import Trial
from tests.rotary import formula


def operands(device, dtype=torch.bfloat16, table=(5, 20)):
    make = Make(device, dtype)
    return make(2, 3, 5, 80), make(2, 1, 5, 80), make(*table), make(*table)


@given(data=st.data(), dtype=st.sampled_from(FLOATS), interleaved=st.booleans())
def test_any_sizes_and_dimension_order(device, data, dtype, interleaved):
    make, sizes = Make(device, dtype), st.integers(0, 5)
    batch, length, depth = (data.draw(s) for s in (sizes, sizes, st.sampled_from([2, 7, 16, 40])))
    table = (*data.draw(st.sampled_from([(), (1,), (batch,)])), length)
    table += (2 * data.draw(st.integers(0, depth // 2)),)
    table_dtype = data.draw(st.sampled_from([dtype, torch.float32]))

    def heads():
        shape, order = (
            (batch, data.draw(sizes), length, depth),
            data.draw(st.permutations(range(4))),
        )
        return make(*(shape[d] for d in order)).permute([order.index(d) for d in range(4)])

    tables = (make(*table, dtype=table_dtype) for _ in range(2))
    call = Call(heads(), heads(), *tables, interleaved=interleaved)
    Trial(Case("rope", None, hpc_ops.rope, formula.rope), call).check()


def test_each_sample_is_as_alone_and_other_channels_are_untouched(device):
    q, k, cos, sin = (t.detach() for t in operands(device, table=(2, 5, 20)))
    q[..., 20], q[..., 21] = torch.inf, -0.0
    together = hpc_ops.rope(q, k, cos, sin)
    for i in range(2):
        alone = hpc_ops.rope(q[i, None], k[i, None], cos[i], sin[i])
        assert all(torch.equal(a[0], b[i]) for a, b in zip(alone, together, strict=True))
    assert torch.equal(together[0][..., 20:].view(torch.int16), q[..., 20:].view(torch.int16))


def test_results_keep_the_dimension_order_of_a_fused_projection(device):
    make = Make(device, torch.bfloat16)
    q, k, _ = make(2, 5, 8, 16).transpose(1, 2).split([4, 2, 2], 1)
    for result in hpc_ops.rope(q, k, make(5, 16), make(5, 16)):
        assert result.transpose(1, 2).is_contiguous()


@pytest.mark.parametrize("used", [0, 1])
def test_an_unused_result(device, used):
    ours, stock = (lambda *args, f=f: f(*args)[used] for f in (hpc_ops.rope, formula.rope))
    Trial(Case("rope", None, ours, stock), Call(*operands(device))).check()


def test_tables_of_another_dtype(device):
    q, k, cos, sin = operands(device, torch.float32)
    call = Call(q, k, cos.bfloat16(), sin.bfloat16())
    Trial(Case("rope", None, hpc_ops.rope, formula.rope), call).check()


@pytest.mark.parametrize("interleaved", [False, True])
def test_second_derivatives(device, interleaved):
    def second(rope):
        inputs = operands(device, torch.float32)
        loss = sum(out.pow(3).sum() for out in rope(*inputs, interleaved=interleaved))
        first = torch.autograd.grad(loss, inputs, create_graph=True)
        return torch.autograd.grad(sum(grad.sum() for grad in first), inputs)

    with hpc_ops.settings(strict=False):
        torch.testing.assert_close(second(hpc_ops.rope), second(formula.rope), rtol=1e-4, atol=1e-3)


@pytest.mark.gpu
def test_offsets_past_32_bits(device):
    _, k, cos, sin = (t.detach() for t in operands(device, table=(5, 80)))
    storage = k.new_empty(2**31 + 1024)
    q = storage.as_strided((2, 1, 5, 80), (2**31, 0, 80, 1)).copy_(k)
    assert torch.equal(*hpc_ops.rope(q, k, cos, sin))


def test_plans():
    def problem(length, depth, rotated, interleaved=False, address=0):
        q = torch.empty(4, 8, length, depth, dtype=torch.bfloat16, device="meta")
        table = q.new_empty(length, rotated)
        return layout_of(q, q, q, q, table, table, interleaved), address, 0

    problems = [problem(4096, 128, 128), problem(1, 128, 128), problem(4096, 80, 20)]
    problems += [problem(4096, 80, 10), problem(4096, 80, 10, True), problem(64, 64, 64, address=2)]
    assert_plans_fit(planner, problems)
    assert_expected_inline(
        "\n".join(next(planner.propose(H100, *p)).name for p in problems),
        """\
packs:heads2_threads128
packs:heads1_threads128
pairs:heads2_threads128
elements:heads4_threads128
pairs:heads2_threads128
elements:heads4_threads128""",
    )


def test_schema():
    assert_expected_inline(
        str(torch.ops.hpc_ops.rope.default._schema),
        """hpc_ops::rope(Tensor q, Tensor k, Tensor cos, Tensor sin, bool interleaved, bool transposed, str? algorithm) -> (Tensor, Tensor)""",
    )


def test_messages(device):
    q, k, cos, sin = operands(device)
    wide, lines = cos.new_zeros(5, 82), []
    for args in (
        (q[0], k, cos, sin),
        (q, k[:1], cos, sin),
        (q, k.half(), cos, sin),
        (q, k, cos[:4], sin[:4]),
        (q, k, cos[:, :19], sin[:, :19]),
        (q, k, wide, wide),
        (q, k, cos, sin[None]),
        (q, k, cos, sin.float()),
        (q, k, cos.long(), sin.long()),
    ):
        with pytest.raises(RuntimeError) as error:
            hpc_ops.rope(*args)
        lines.append(str(error.value))
    assert_expected_inline(
        "\n".join(lines),
        """\
hpc_ops.rope: expected `q` to be [batch, heads, length, size], got shape [3, 5, 80]
hpc_ops.rope: expected `k` to have shape [2, heads, 5, 80], got [1, 1, 5, 80]
hpc_ops.rope: expected `k` to have dtype torch.bfloat16, got torch.float16
hpc_ops.rope: expected `cos` to have shape [5, channels] or [2, 5, channels], got [4, 20]
hpc_ops.rope: expected `cos` to have an even number of channels, at most the head size of 80, got 19
hpc_ops.rope: expected `cos` to have an even number of channels, at most the head size of 80, got 82
hpc_ops.rope: expected `sin` to have shape [5, 20], got [1, 5, 20]
hpc_ops.rope: expected `sin` to have dtype torch.bfloat16, got torch.float32
hpc_ops.rope: expected `cos` to have a floating-point dtype, got torch.int64""",
    )
