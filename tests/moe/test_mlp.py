"""What moe_mlp promises on hard routings and bad arguments."""

from functools import partial
from itertools import product

import pytest
import torch
from expecttest import assert_expected_inline
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import hpc_ops
from hpc_ops.moe import dispatch
from hpc_ops.moe.experts import planner
from tests.contract import Call, Make
from tests.contract.memory import poisoned_allocations, same_bits
from tests.contract.planning import assert_plans_fit
from tests.contract.trial import Trial, run
from tests.moe.cases_mlp import case, layer
from tests.moe.formula import mlp

small_layer = partial(layer, (8,), 2, 4, 24, 16)


def check(device, inputs, function=None):
    return Trial.of(case("edge", inputs), device, torch.bfloat16).check(function)


def test_schemas_and_messages(device):
    make = Make(device, torch.bfloat16)

    def complaint(changes):
        with pytest.raises(RuntimeError) as caught:
            hpc_ops.moe_mlp(*small_layer(make).replace(changes).args)
        return str(caught.value)

    ops = torch.ops.hpc_ops.moe_mlp, torch.ops.hpc_ops.moe_mlp_backward
    lines = [
        *(str(op.default._schema) for op in ops),
        complaint({0: make(8, 25)}),
        complaint({1: make(4, 31, 24)}),
        complaint({2: make(4, 16, 24)}),
        complaint({2: make(4, 24, 16).half()}),
        complaint({3: make(8, 3)}),
        complaint({3: make.integers(0, 4, 8, 2)}),
        complaint({4: make.integers(0, 4, 7, 2)}),
        complaint({4: make(8, 2)}),
    ]
    assert_expected_inline(
        "\n".join(lines),
        """\
hpc_ops::moe_mlp(Tensor x, Tensor gate_up_weight, Tensor down_weight, Tensor weights, Tensor expert_ids, bool keep, str? algorithm) -> (Tensor, Tensor?)
hpc_ops::moe_mlp_backward(Tensor grad, Tensor x, Tensor gate_up_weight, Tensor down_weight, Tensor weights, Tensor expert_ids, Tensor? kept, bool[4] needs) -> (Tensor?, Tensor?, Tensor?, Tensor?)
hpc_ops.moe_mlp: expected `x` to end in size 24, since `gate_up_weight` has shape [4, 32, 24], got shape [8, 25]
hpc_ops.moe_mlp: expected `gate_up_weight` to have shape [experts, 2 * inner, hidden], with at least one expert, got [4, 31, 24]
hpc_ops.moe_mlp: expected `down_weight` to have shape [4, 24, 16], got [4, 16, 24]
hpc_ops.moe_mlp: expected `down_weight` to have dtype torch.bfloat16, got torch.float16
hpc_ops.moe_mlp: expected `weights` to have shape [8, 2], got [8, 3]
hpc_ops.moe_mlp: expected `weights` to have dtype torch.bfloat16 or torch.float16 or torch.float32, got torch.int64
hpc_ops.moe_mlp: expected `expert_ids` to have a row for each token, since `x` has shape [8, 24], got shape [7, 2]
hpc_ops.moe_mlp: expected `expert_ids` to have dtype torch.int64 or torch.int32, got torch.bfloat16""",
    )


def test_too_many_experts_are_refused():
    weight = (dispatch.MAX_EXPERTS + 1, 16, 8), (128, 8, 1), True
    with pytest.raises(RuntimeError, match="at most 2048 experts, got 2049"):
        assert_plans_fit(planner, [(4, weight, weight, torch.bfloat16)])


def test_idle_experts_get_zero_gradients_and_are_never_read(device):
    def inputs(make):
        x, gate_up, down, weights, _ = (t.detach() for t in layer((8,), 1, 4, 24, 16, make).args)
        gate_up[1::2] = down[1::2] = torch.nan
        ids = make.tensor([[2], [0], [2], [2], [0], [2], [0], [2]], torch.int64)
        return Call(*(t.requires_grad_() for t in (x, gate_up, down, weights)), ids)

    values = check(device, inputs).values
    assert all(value.isfinite().all() for value in values.values())
    for weight in ("gradient of 1", "gradient of 2"):
        assert values[weight].flatten(1).any(1).tolist() == [True, False, True, False]


@pytest.mark.parametrize("bad_id", [-1, 4, 2**32 + 1, -(2**32), 2**63 - 1, -(2**63)])
def test_a_slot_without_an_expert_contributes_nothing(device, bad_id):
    def inputs(make):
        x, gate_up, down, weights, ids = (t.detach() for t in small_layer(make).args)
        ids[::2, 1] = ids[5] = bad_id
        weights[::2, 1] = x[5] = torch.nan
        return Call(*(t.requires_grad_() for t in (x, gate_up, down, weights)), ids)

    values = check(device, inputs).values
    assert all(value.isfinite().all() for value in values.values())
    assert not values["output 0"][5].any()


@pytest.mark.parametrize(
    "inputs",
    [
        partial(small_layer, ids=(7, 9)),
        partial(layer, (2, 0), 2, 4, 24, 16),
        partial(layer, (8,), 0, 4, 24, 16),
        partial(layer, (8,), 2, 4, 0, 16),
        partial(layer, (8,), 2, 4, 24, 0),
    ],
    ids=["no valid id", "no tokens", "no choices", "no hidden", "no inner"],
)
def test_nothing_to_compute_gives_zeros(device, inputs):
    call = inputs(Make(device, torch.bfloat16))
    with poisoned_allocations():
        values = run(hpc_ops.moe_mlp, call).values
    assert values["output 0"].shape == call.args[0].shape
    assert not any(value.any() for value in values.values())


@given(st.integers(1, 300), st.integers(1, 10), st.integers(1, 12), st.integers(1, 14))
def test_any_routing(device, tokens, k, experts, drawn):
    check(device, partial(layer, (tokens,), k, experts, 24, 16, ids=(0, drawn)))


def test_it_takes_what_moe_route_returns(device):
    def through_router(experts, x, gate_up, down, logits):
        return experts(x, gate_up, down, *hpc_ops.moe_route(logits, 2))

    make = Make(device, torch.float32)
    call = Call(*small_layer(make).args[:3], make(8, 4))
    ours, stock = (run(partial(through_router, f), call).values for f in (hpc_ops.moe_mlp, mlp))
    torch.testing.assert_close(ours, stock)


def test_autocast_leaves_the_routing_weights_alone(device):
    x, gate_up, down, weights, ids = small_layer(Make(device, torch.float32)).args
    with torch.autocast(device, torch.bfloat16):
        out = hpc_ops.moe_mlp(x, gate_up, down, weights, ids)
    lowered = (tensor.bfloat16() for tensor in (x, gate_up, down))
    assert same_bits(out, hpc_ops.moe_mlp(*lowered, weights, ids))


def test_double_backward(device):
    def penalty_gradients(function, *inputs):
        grads = torch.autograd.grad(function(*inputs).square().sum(), inputs[:4], create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), inputs[:4])

    inputs = small_layer(Make(device, torch.float32), ids=(0, 5)).args
    with hpc_ops.settings(strict=False):
        ours = penalty_gradients(hpc_ops.moe_mlp, *inputs)
    for actual, expected in zip(ours, penalty_gradients(mlp, *inputs), strict=True):
        size = expected.abs().max()
        torch.testing.assert_close(actual / size, expected / size)


def test_a_call_recorded_without_grad_can_be_trained(device):
    check(device, small_layer, lambda *args: torch.ops.hpc_ops.moe_mlp(*args, False, None)[0])


@pytest.mark.parametrize(("frozen", "products"), [((), 9), ((1, 2), 6), ((0, 1, 2), 4)])
def test_frozen_tensors_cost_no_products(device, frozen, products):
    inputs = small_layer(Make(device, torch.bfloat16), frozen=frozen).args
    with FlopCounterMode(display=False) as counter:
        hpc_ops.moe_mlp(*inputs).sum().backward()
    assert counter.get_total_flops() == products * 2 * 16 * 24 * 16


def test_the_reference_serves_other_dtypes_and_meta_tensors():
    inputs = small_layer(Make("cpu", torch.float64), ids=(-1, 5)).args
    torch.testing.assert_close(hpc_ops.moe_mlp(*inputs), mlp(*inputs))
    assert hpc_ops.moe_mlp(*(tensor.to("meta") for tensor in inputs)).shape == (8, 24)


def test_plans_fit_every_card():
    def dense(experts, rows, columns):
        return (experts, rows, columns), (rows * columns, columns, 1), True

    sizes = product((1, 2**19), (1, 2048), (19, 768))
    problems = [(n, dense(e, 2 * i, 64), dense(e, 64, i), torch.bfloat16) for n, e, i in sizes]
    assert_plans_fit(planner, problems)


@pytest.mark.gpu
@pytest.mark.parametrize("experts", [1, 7, 257, 2048])
@pytest.mark.parametrize(("tokens", "k"), [(1, 1), (33, 3), (2049, 1), (65536, 8), (70001, 3)])
def test_the_sort_is_stable(device, experts, tokens, k):
    ids = torch.randint(-1, experts + 1, (tokens, k), device=device)
    with poisoned_allocations():
        indices = dispatch.sort_slots(ids.get_device(), ids, experts).indices.long()
    ends, rows, row_tokens = indices[: experts + 2 * ids.numel()].split(
        [experts, *[ids.numel()] * 2]
    )
    keys, slots = torch.where(ids < 0, experts, ids).flatten().sort(stable=True)
    used = int((keys < experts).sum())
    assert torch.equal(ends, keys.bincount(minlength=experts)[:experts].cumsum(0))
    assert torch.equal(rows[slots[:used]], torch.arange(used, device=device))
    assert (rows[slots[used:]] == -1).all()
    assert torch.equal(row_tokens[:used], slots[:used] // k)
